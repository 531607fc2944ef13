"""If the user's model can be fitted to the data, so can an ensemble of its clones."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from joblib import parallel_config
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, StackingClassifier
from sklearn.impute import MissingIndicator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    KFold,
    PredefinedSplit,
    TimeSeriesSplit,
)
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from sklearn.svm import LinearSVC
from xgboost import XGBRegressor

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from tests.datasets import make_numeric_data, make_people_frame
from tests.reference import assert_efficient

SMALL_ENSEMBLE = {"n_estimators": 6, "random_state": 0}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=3, subsample=0.5, seed=42),
        LGBMRegressor(n_estimators=3, subsample=0.5, subsample_freq=1, verbose=-1, seed=42),
        LGBMRegressor(n_estimators=3, subsample=0.5, subsample_freq=1, verbose=-1, bagging_seed=4),
    ],
    ids=["xgboost", "lightgbm", "bagging_seed"],
)
def test_seed_alias_is_replaced_in_members_and_preserved_in_model_list(model):
    X, y = make_numeric_data("regression")
    ensemble = UncertainEnsembleRegressor(model, max_samples=1.0, **SMALL_ENSEMBLE)
    outputs = ensemble.fit(X, y).predict_members(X)
    assert len(np.unique(outputs, axis=0)) == 6
    actual = ExplanationUncertainty([model]).fit(X, y).predict(X)
    np.testing.assert_allclose(actual, clone(model).fit(X, y).predict(X), rtol=1e-6)


def test_inner_cv_splitter_is_seeded_without_modifying_original():
    search = GridSearchCV(Ridge(), {"alpha": [1]}, cv=KFold(shuffle=True))

    def fit_best_scores():
        ensemble = UncertainEnsembleRegressor(search, **SMALL_ENSEMBLE).fit(*make_numeric_data())
        return [member.best_score_ for member in ensemble.estimators_]

    scores = fit_best_scores()
    repeated_scores = fit_best_scores()
    assert scores == repeated_scores
    assert search.cv.random_state is None


def test_inner_time_series_split_never_trains_on_future_rows():
    X = np.arange(600.0)[:, None]
    search = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 40]}, cv=TimeSeriesSplit(3))
    ensemble = UncertainEnsembleRegressor(search, **SMALL_ENSEMBLE).fit(X, np.sin(X[:, 0] / 8))
    assert all(member.best_score_ < 0.1 for member in ensemble.estimators_)


@pytest.mark.parametrize(
    "model",
    [
        LinearSVC(penalty="l1"),
        GridSearchCV(LinearSVC(penalty="l1"), {"C": [1]}, cv=2),
    ],
    ids=["unwrapped", "search"],
)
def test_liblinear_is_reproducible_with_threading_backend(model):
    X, y = make_numeric_data(n_rows=2000, n_features=30)
    X[:, 1] = X[:, 0]

    def fit_coefficients(n_jobs):
        ensemble = UncertainEnsembleClassifier(model, n_jobs=n_jobs, **SMALL_ENSEMBLE)
        members = ensemble.fit(X, y).estimators_
        return [getattr(member, "best_estimator_", member).coef_ for member in members]

    with parallel_config("threading"):
        np.testing.assert_array_equal(fit_coefficients(4), fit_coefficients(1))


def make_rare_category_data(n_rows):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"c": rng.choice(["a", "b"], n_rows), "x": rng.normal(size=n_rows)})
    X.loc[0, "c"] = "rare"
    return X, X.x + rng.normal(size=n_rows) > 0


def make_encoder_pipeline(encoder, model=None):
    column_transformer = make_column_transformer((encoder, ["c"]), remainder="passthrough")
    return make_pipeline(column_transformer, model or LogisticRegression())


@pytest.mark.parametrize("n_rows", [200, 6000])
@pytest.mark.parametrize(
    "model",
    [
        make_encoder_pipeline(OneHotEncoder()),
        make_encoder_pipeline(OneHotEncoder(drop="first")),
        make_encoder_pipeline(make_pipeline(OrdinalEncoder(), OneHotEncoder())),
        GridSearchCV(
            make_encoder_pipeline(OrdinalEncoder()), {}, cv=[(np.arange(100), np.arange(100, 200))]
        ),
    ],
    ids=["one-hot", "drop", "nested", "search"],
)
@pytest.mark.filterwarnings("ignore:Scoring failed", "ignore:One or more of the test scores")
def test_encoders_accept_rare_category_without_extending_subsamples(model, n_rows):
    X, y = make_rare_category_data(n_rows)
    explainer = ExplanationUncertainty(
        UncertainEnsembleClassifier(model, **SMALL_ENSEMBLE), background=9
    ).fit(X, y)
    assert_efficient(explainer.explain(X[:3]), explainer.predict_proba(X[:3])[:, 1])
    assert {len(rows) for rows in explainer.estimator_.estimators_samples_} == {n_rows // 2}
    with pytest.raises(ValueError, match="unknown categor"):
        explainer.predict(X[:1].assign(c="never seen"))


class CustomEncoder(FunctionTransformer):
    def fit(self, X, y=None):
        self.codes_ = {label: code for code, label in enumerate(set(X.c))}
        return self

    def transform(self, X):
        return np.array([[self.codes_[label]] for label in X.c])


def make_rare_class_data(n_rare):
    X, y = make_numeric_data(n_rows=3000, n_features=2)
    return X, np.where(np.arange(3000) < n_rare, 2, y)


def make_rare_missing_value_data():
    X, y = make_numeric_data(n_rows=3000, n_features=2)
    X[:, 0] = np.where(X[:, 0] > 0, np.nan, 0)
    X[0, 1] = np.nan
    return X, y


COUNTS = np.random.default_rng(0).poisson(2, (300, 3))
MODELS_REQUIRING_RARE_ROWS = {
    "custom encoder": (make_encoder_pipeline(CustomEncoder()), make_rare_category_data(3000)),
    "encoder in a wrapper": (
        StackingClassifier(
            [("a", make_encoder_pipeline(OneHotEncoder()))], cv=[(np.arange(200), np.arange(200))]
        ),
        make_rare_category_data(200),
    ),
    "CategoricalNB": (CategoricalNB(), (COUNTS, COUNTS[:, 0] > 2)),
    "early stopping": (
        HistGradientBoostingClassifier(max_iter=3, early_stopping=True),
        make_rare_class_data(4),
    ),
    "calibration": (CalibratedClassifierCV(GaussianNB()), make_rare_class_data(6)),
    "rare missing value": (
        make_pipeline(MissingIndicator(), LogisticRegression()),
        make_rare_missing_value_data(),
    ),
}


@pytest.mark.parametrize("case_name", MODELS_REQUIRING_RARE_ROWS)
def test_subsample_is_extended_by_few_rows_when_model_requires_them(case_name):
    model, (X, y) = MODELS_REQUIRING_RARE_ROWS[case_name]
    clone(model).fit(X, y).predict(X)
    ensemble = UncertainEnsembleClassifier(model, **SMALL_ENSEMBLE).fit(X, y)
    assert len(ensemble.predict(X)) == len(y)
    assert max(map(len, ensemble.estimators_samples_)) <= len(y) // 2 + 6


def test_model_that_requires_most_rows_raises_with_max_samples_hint():
    ensemble = UncertainEnsembleRegressor(KNeighborsRegressor(200), rescale_members=False)
    with pytest.raises(ValueError, match=r"(?s)n_neighbors.*raise max_samples"):
        ensemble.fit(*make_numeric_data())


@pytest.mark.parametrize("is_list", [False, True])
def test_predefined_splits_are_reindexed_to_subsample(is_list):
    X, y = make_numeric_data("regression")
    folds = PredefinedSplit(np.where(np.arange(300) % 3, -1, 0))
    ensemble = UncertainEnsembleRegressor(
        RidgeCV(cv=list(folds.split()) if is_list else folds), **SMALL_ENSEMBLE
    ).fit(X, y)
    for member, rows in zip(ensemble.estimators_, ensemble.estimators_samples_, strict=True):
        ((train, test),) = member.cv if is_list else member.cv.split()
        assert (rows[train] % 3).all()
        assert not (rows[test] % 3).any()
        assert len(train) + len(test) == len(rows)


@pytest.mark.parametrize("explainer", ["shapley", "lime", "tree"])
@pytest.mark.parametrize("background", [20, "mean"])
def test_column_mixing_numbers_and_one_string_is_explained(explainer, background):
    X = pd.DataFrame({"z": [*np.arange(199) % 4, "unknown"], "a": np.arange(200) % 5})
    if (explainer, background) == ("lime", "mean"):
        background = "all"
    estimator = ExplanationUncertainty(
        UncertainEnsembleClassifier(**SMALL_ENSEMBLE), explainer=explainer, background=background
    )
    result = estimator.fit(X, np.arange(200) % 2).explain(X[-3:])
    assert np.abs(result.values[:, 0]).max() > 0.3 > np.abs(result.values[:, 1]).max()
    assert not result.novel.any()


@pytest.mark.parametrize(
    "wrap_model",
    [lambda model: model, lambda model: make_pipeline(FunctionTransformer(), model)],
    ids=["unwrapped", "pipeline"],
)
@pytest.mark.parametrize(
    "estimator_class", [UncertainEnsembleClassifier, ExplanationUncertainty, StableRanker]
)
def test_catboost_with_cat_features_list_can_be_cloned_and_searched(estimator_class, wrap_model):
    X, y = make_people_frame(80)
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = wrap_model(CatBoostClassifier(2, cat_features=["town"], **options))
    estimator = (
        UncertainEnsembleClassifier(model, n_estimators=2)
        if estimator_class is UncertainEnsembleClassifier
        else estimator_class([model])
    )
    search = GridSearchCV(estimator, {"random_state": [0]}, cv=2, scoring="accuracy")
    assert search.fit(X[["town", "age"]], y).best_score_ > 0.3


def test_members_with_decision_threshold_use_majority_vote():
    X, y = make_numeric_data()
    ensemble = UncertainEnsembleClassifier(
        FixedThresholdClassifier(LogisticRegression(), threshold=0.9), **SMALL_ENSEMBLE
    )
    positive_vote_fraction = np.mean(
        [member.predict(X) for member in ensemble.fit(X, y).estimators_], axis=0
    )
    np.testing.assert_array_equal(ensemble.predict(X), positive_vote_fraction > 0.5 + 1e-9)
    assert ensemble.predict(X).sum() < (ensemble.predict_proba(X)[:, 1] > 0.5).sum() / 2


def test_score_handles_rows_with_absent_class():
    X, _ = make_numeric_data()
    y = np.digitize(X[:, 0], [0, 1.5])
    explainer = ExplanationUncertainty(
        UncertainEnsembleClassifier(LogisticRegression(), **SMALL_ENSEMBLE)
    ).fit(X, y)
    X = X[y != 2][:150]
    y = y[y != 2][:150]
    class_0_fraction = np.mean(y == 0)
    loss = log_loss(y, explainer.predict_proba(X), labels=[0, 1, 2])
    predictive_score = 1 + loss / (
        class_0_fraction * np.log(class_0_fraction)
        + (1 - class_0_fraction) * np.log(1 - class_0_fraction)
    )
    assert explainer.score(X, y) == pytest.approx(predictive_score * explainer.explain(X).stability)


@pytest.mark.filterwarnings(
    "ignore:The score is the predictive score minus 2", "ignore:The members are ident"
)
@pytest.mark.parametrize("estimator_class", [ExplanationUncertainty, StableRanker])
def test_undefined_stability_ranks_by_predictive_score_and_below_defined_stability(estimator_class):
    X, y = make_numeric_data("regression")
    estimator = estimator_class(
        UncertainEnsembleRegressor(Ridge(), max_samples=1.0, **SMALL_ENSEMBLE)
    )
    grid = {"estimator__estimator__alpha": [1e9, 1e4, 1]}
    assert GridSearchCV(estimator, grid, cv=2).fit(X, y).best_index_ == 2
    underfitted_grid = {"estimator__estimator__alpha": [1e9], "estimator__max_samples": [0.5]}
    assert GridSearchCV(estimator, [grid, underfitted_grid], cv=2).fit(X, y).best_index_ == 3


@pytest.mark.parametrize("n_models", [1, 3])
def test_model_list_respects_decision_threshold(n_models):
    X, y = make_numeric_data()
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.9)
    actual = ExplanationUncertainty([model] * n_models).fit(X, y).predict(X)
    np.testing.assert_array_equal(actual, clone(model).fit(X, y).predict(X))
