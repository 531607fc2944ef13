"""A member emulates a fit on all rows. The independent reference is a fit on repeated rows."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from scipy.stats import uniform
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import HuberRegressor, Lasso, LogisticRegression, Ridge, RidgeCV
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.model_selection import GridSearchCV, ParameterGrid, RandomizedSearchCV
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    StableSelector,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from tests.low_evidence_populations import draw_strong_rare_flag

LIGHTGBM_PARAMS = {"n_estimators": 10, "verbose": -1, "n_jobs": 1}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.integers(8, size=(200, 3)).astype(float)
    return X, X[:, 0] - X[:, 1] + rng.normal(size=200)


def fit_pair(model, X, y, **options):
    options = {"n_estimators": 2, "block_size": 1, "random_state": 0} | options
    return UncertainEnsembleRegressor(model, **options).fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        Ridge(alpha=500),
        Lasso(alpha=0.5),
        HuberRegressor(alpha=50, tol=1e-9),
        KernelRidge(alpha=5, kernel="rbf"),
        SVR(C=0.1, gamma=0.1, tol=1e-8),
        DecisionTreeRegressor(min_samples_leaf=15, min_samples_split=40),
        DecisionTreeRegressor(min_samples_leaf=0.1),
        HistGradientBoostingRegressor(max_iter=10, l2_regularization=20),
        LGBMRegressor(reg_lambda=20, reg_alpha=5, **LIGHTGBM_PARAMS),
        LGBMRegressor(min_data_in_leaf=30, lambda_l2=20, **LIGHTGBM_PARAMS),
        XGBRegressor(n_estimators=5, max_depth=2, n_jobs=1),
        XGBRegressor(n_estimators=5, gamma=30, min_child_weight=16, alpha=9, n_jobs=1),
        make_pipeline(StandardScaler(), TransformedTargetRegressor(Ridge(alpha=100))),
        VotingRegressor([("strong", Ridge(alpha=900)), ("weak", Ridge(alpha=90))]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_member_equals_fit_on_its_rows_repeated(model, data):
    X, y = data
    ensemble = fit_pair(model, X, y)
    rows = ensemble.estimators_samples_[0].repeat(2)
    expected = clone(model).fit(X[rows], y[rows]).predict(X)
    assert_allclose(ensemble.estimators_[0].predict(X), expected, atol=1e-3)


@pytest.mark.parametrize("model", [LogisticRegression(C=0.01, tol=1e-9), BernoulliNB(alpha=20)])
def test_classifier_on_a_quarter_equals_fit_on_four_copies(model, data):
    X, y = data
    ensemble = UncertainEnsembleClassifier(model, n_estimators=2, max_samples=0.25, block_size=1)
    rows = ensemble.fit(X, y > 0).estimators_samples_[0].repeat(4)
    expected = clone(model).fit(X[rows], y[rows] > 0).predict_proba(X)
    assert_allclose(ensemble.estimators_[0].predict_proba(X), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "expected_params"),
    [
        (KNeighborsRegressor(9), {"n_neighbors": 5}),
        (KNeighborsRegressor(1), {"n_neighbors": 1}),
        (RidgeCV(alphas=(2, 20)), {"alphas": [1, 10]}),
        (RandomForestRegressor(2, max_samples=50, min_samples_leaf=6), {"min_samples_leaf": 6}),
        (
            MLPRegressor(hidden_layer_sizes=2, alpha=1, max_iter=2),
            {"batch_size": 100, "alpha": 0.5},
        ),
        (BaggingRegressor(Ridge(8), n_estimators=2, max_samples=50), {"estimator__alpha": 8}),
        (
            make_pipeline(LocallyLinearEmbedding(n_neighbors=30, n_components=1), Ridge()),
            {"locallylinearembedding__n_neighbors": 30, "ridge__alpha": 0.5},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_member_parameters_are_rescaled_and_user_model_is_unchanged(model, expected_params, data):
    original_repr = repr(model)
    params = fit_pair(model, *data).estimators_[0].get_params()
    assert {name: params[name] for name in expected_params} == expected_params
    assert repr(model) == original_repr


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (Ridge(), {"alpha": range(500, 900, 200)}),
        (Pipeline([("model", Ridge())]), {"model": [Lasso()], "model__alpha": [0.5, 1]}),
        (Pipeline([("model", Lasso())]), {"model": [Ridge(500), Ridge(900)]}),
        (XGBRegressor(n_estimators=5, max_depth=2, n_jobs=1), {"lambda": [100, 900]}),
        (LGBMRegressor(**LIGHTGBM_PARAMS), {"lambda_l2": [100, 900]}),
    ],
)
def test_member_of_a_search_equals_its_best_candidate_on_repeated_rows(model, grid, data):
    X, y = data
    ensemble = fit_pair(GridSearchCV(model, grid, cv=2), X, y)
    member = ensemble.estimators_[0]
    rows = ensemble.estimators_samples_[0].repeat(2)
    expected_model = clone(model).set_params(**ParameterGrid(grid)[member.best_index_])
    assert_allclose(member.predict(X), expected_model.fit(X[rows], y[rows]).predict(X), atol=1e-3)


@pytest.mark.parametrize("alphas", [uniform(100, 1), [100.2, 100.4, 100.6]])
def test_randomized_search_draws_rescaled_candidates(alphas, data):
    search = RandomizedSearchCV(Ridge(), {"alpha": alphas}, n_iter=2, cv=2)
    member = fit_pair(search, *data).estimators_[0]
    assert_allclose(member.cv_results_["param_alpha"], [50.25, 50.25], atol=0.25)


def test_catboost_search_over_an_alias_is_rescaled(data):
    model = CatBoostRegressor(3, depth=1, verbose=0, thread_count=1, allow_writing_files=False)
    search = GridSearchCV(model, {"reg_lambda": [8], "eta": [0.5]}, cv=2)
    params = fit_pair(search, *data).estimators_[0].best_estimator_.get_all_params()
    assert (params["l2_leaf_reg"], params["learning_rate"]) == (4, 0.5)


def test_adaboost_member_equals_fit_on_its_rows_repeated(data):
    X, y = data
    model = AdaBoostClassifier(LogisticRegression(tol=1e-9), n_estimators=2)
    ensemble = UncertainEnsembleClassifier(model, n_estimators=1, block_size=1).fit(X, y > 0)
    rows = ensemble.estimators_samples_[0].repeat(2)
    expected = clone(model).fit(X[rows], y[rows] > 0).estimators_[0].coef_
    assert_allclose(ensemble.estimators_[0].estimators_[0].coef_, expected, atol=1e-5)


@pytest.mark.parametrize("early_stopping", ["auto", True])
def test_histogram_boosting_repeats_rows_for_a_rare_category_unless_it_stops_early(early_stopping):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=400), "city": pd.Categorical([0] * 16 + [1, 2] * 192)})
    y = X.x + 10 * (X.city == 0) + rng.normal(size=400)
    model = HistGradientBoostingRegressor(
        learning_rate=0.5, max_iter=6, min_samples_leaf=5, early_stopping=early_stopping
    )
    ensemble = fit_pair(model, X, y, n_estimators=6)
    fitted_row_count = ensemble.estimators_[0]._predictors[0][0].nodes["count"][0]
    if early_stopping is True:
        assert fitted_row_count < 200
    else:
        assert_allclose(ensemble.predict(X[:16]).mean(), y[:16].mean(), rtol=0.1)


def test_rescale_members_false_trains_the_model_unchanged(data):
    X, y = data
    ensemble = fit_pair(Ridge(alpha=500), X, y, rescale_members=False)
    rows = ensemble.estimators_samples_[0]
    assert_allclose(ensemble.estimators_[0].coef_, Ridge(alpha=500).fit(X[rows], y[rows]).coef_)


def test_invalid_rescale_members_raises(data):
    with pytest.raises(ValueError, match="rescale_members must be one of"):
        fit_pair(Ridge(), *data, rescale_members="yes")


def test_reference_estimator_is_the_users_model_on_all_rows(data):
    X, y = data
    model = RandomForestRegressor(3, min_samples_leaf=4, random_state=7)
    actual = fit_pair(model, X, y).reference_estimator_.predict(X)
    assert_allclose(actual, clone(model).fit(X, y).predict(X))


def test_small_plain_subsamples_need_no_fit_on_all_rows(data):
    ensemble = fit_pair(Ridge(), *data, max_samples=0.1, rescale_members=False)
    assert ensemble.reference_estimator_ is None


@pytest.mark.parametrize("n_retrains", [0, 4])
def test_catboost_members_keep_the_learning_rate_of_a_full_fit(data, n_retrains):
    model = CatBoostRegressor(300, depth=1, verbose=0, thread_count=1, allow_writing_files=False)
    if n_retrains:
        explainer = ExplanationUncertainty(model, n_retrains=n_retrains, background=5).fit(*data)
        member = explainer.retrained_.estimators_[0]
    else:
        member = fit_pair(model, *data).estimators_[0]
    assert member.learning_rate_ == pytest.approx(model.fit(*data).learning_rate_)
    assert member.get_all_params()["l2_leaf_reg"] == 1.5


def test_automatic_early_stopping_follows_the_full_row_count():
    X = np.random.default_rng(0).normal(size=(10_002, 1))
    ensemble = fit_pair(HistGradientBoostingRegressor(max_iter=2), X, X[:, 0])
    assert ensemble.estimators_[0].do_early_stopping_


@pytest.mark.parametrize(
    ("model", "has_repeats"),
    [
        (GradientBoostingRegressor(n_estimators=2), True),
        (GradientBoostingRegressor(n_estimators=2, n_iter_no_change=1), False),
        (HistGradientBoostingRegressor(max_iter=2, early_stopping=True), False),
        (make_pipeline(StandardScaler(), RidgeCV()), False),
    ],
)
def test_bootstrap_repeats_no_row_for_a_model_with_a_validation_split(model, has_repeats, data):
    ensemble = fit_pair(model, *data, bootstrap=True, max_samples=1.0)
    rows = ensemble.estimators_samples_[0]
    assert len(rows) == (200 if has_repeats else 100)
    assert (len(set(rows)) < len(rows)) == has_repeats


def test_dominant_category_gets_the_importance_of_a_full_fit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=300), "city": pd.Categorical(rng.integers(4, size=300))})
    y = X.a + 4 * (X.city.cat.codes % 2) + 0.5 * rng.normal(size=300)
    model = LGBMRegressor(**LIGHTGBM_PARAMS | {"n_estimators": 30})
    explainer = ExplanationUncertainty(model, random_state=0).fit(X, y)
    expected = np.abs(ExplanationUncertainty([model]).fit(X, y).transform(X)).mean(axis=0)
    assert_allclose(explainer.explain(X).importance().values, expected, rtol=0.1)
    ranking = StableRanker(FrozenEstimator(explainer.estimator_), k=1).fit(X).explain_global(X)
    assert (ranking.order[0, 0], ranking.n_verified[0]) == (1, 1)
    assert StableSelector(model, random_state=0).fit(X, y).get_support().all()


def test_rare_flag_gets_the_value_of_a_full_fit():
    X, y = draw_strong_rare_flag(np.random.default_rng(0))
    model = HistGradientBoostingRegressor(max_iter=20, max_leaf_nodes=6)
    row = X[X[:, -1] == 1][:1]
    expected = ExplanationUncertainty([model]).fit(X, y).transform(row)[0, -1]
    actual = ExplanationUncertainty(model, random_state=0).fit(X, y).transform(row)[0, -1]
    assert actual == pytest.approx(expected, rel=0.15)
