import pickle

import numpy as np
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping
from scipy import stats
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleRegressor, load
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.networks import make_classifier, make_sequential
from tests.reference import assert_efficient, enumerate_shapley_values, make_output_function


def wrap_deployed_model(model, estimator_class=ExplanationUncertainty, **options):
    """Return an unfitted explainer or ranker that freezes `model` and retrains clones of it."""
    return estimator_class(FrozenEstimator(model), **{"n_retrains": 8, "random_state": 0} | options)


def test_values_come_from_deployed_model_and_member_std_from_retrained_models(tmp_path):
    X, y = make_people_frame()
    model = add_encoder(LogisticRegression(max_iter=1000)).fit(X, y)
    explainer = wrap_deployed_model(model, background=X[:9]).fit(X, y)
    result = explainer.explain(X[:4])
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(make_output_function(model), X[:4], X[:9])
    )
    np.testing.assert_allclose(result.predictions, model.predict_proba(X[:4])[:, 1])
    np.testing.assert_array_equal(explainer.predict_proba(X), model.predict_proba(X))
    expected_member_values = [
        enumerate_shapley_values(make_output_function(member), X[:4], X[:9])
        for member in explainer.retrained_.estimators_
    ]
    np.testing.assert_allclose(result.member_values, expected_member_values)
    np.testing.assert_allclose(result.member_std, np.std(expected_member_values, axis=0, ddof=1))
    np.testing.assert_array_equal(
        result.confidence_interval(), result.confidence_interval(over="refit")
    )
    np.testing.assert_allclose(
        np.mean(result.confidence_interval(over="data"), 0), np.mean(expected_member_values, 0)
    )
    result.save(tmp_path / "result")
    np.testing.assert_array_equal(load(tmp_path / "result").to_frame().low, result.to_frame().low)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(explainer)).transform(X[:4]), result.values
    )


@pytest.mark.parametrize("explainer", ["shapley", "sampling", "kernel"])
def test_values_with_default_background_match_enumeration_over_training_set(explainer):
    X, y = make_numeric_data(n_rows=800)
    model = XGBClassifier(n_estimators=10).fit(X, y)
    result = wrap_deployed_model(model, explainer=explainer).fit(X, y).explain(X[:5])
    assert_efficient(result, model.predict_proba(X[:5])[:, 1])
    errors = result.values - enumerate_shapley_values(make_output_function(model), X[:5], X)
    assert (np.abs(errors) < 5 * result.standard_error).all()
    assert np.linalg.norm(errors) < 0.05 * np.linalg.norm(result.values)


@pytest.mark.slow
def test_refit_intervals_and_replication_match_independent_refits():
    rng = np.random.default_rng(0)
    slopes = np.array([1, 0.93, 0.5, 0])
    rows = np.ones((1, 4))
    background = np.zeros((1, 4))
    runs = []
    for _ in range(100):
        X = rng.normal(size=(200, 4))
        y = X @ slopes + rng.normal(size=200)
        model = LinearRegression().fit(X, y)
        options = {"background": background, "n_retrains": 12}
        result = wrap_deployed_model(model, **options).fit(X, y).explain(rows)
        ranking = wrap_deployed_model(model, StableRanker, k=1, **options).fit(X, y).explain(rows)
        runs.append((model.coef_, *result.confidence_interval(), ranking))
    refit_coefficients, low, high, rankings = zip(*runs, strict=True)
    is_covered = (np.array(low) <= refit_coefficients) & (refit_coefficients <= np.array(high))
    assert 0.92 < is_covered[~np.eye(100, dtype=bool)].mean() < 0.985
    top_features = np.argmax(refit_coefficients, axis=1)
    assert [x.order[0, 0] for x in rankings] == top_features.tolist()
    replication_rate = np.mean(top_features[:, None] == top_features)
    assert np.mean([x.replication for x in rankings]) == pytest.approx(replication_rate, abs=0.12)
    error_count = sum(x.n_verified[0] and x.order[0, 0] != 0 for x in rankings)
    assert error_count <= stats.binom.ppf(0.999, 100, 0.05)


class LargeLeafTree(DecisionTreeRegressor):
    """Its leaf size is not a parameter, and so cannot be rescaled."""

    def __init__(self, random_state=None):
        super().__init__(min_samples_leaf=22, random_state=random_state)


def test_feature_unused_by_retrained_models_has_wide_interval_and_unverified_rank():
    rng = np.random.default_rng(0)
    X = np.c_[rng.permutation(1000) < 26, rng.normal(size=1000)]
    y = X @ [9, 1] + rng.normal(size=1000)
    model = LargeLeafTree().fit(X, y)
    result = wrap_deployed_model(model).fit(X, y).explain([[1, 1]])
    assert not result.member_values[:, 0, 0].any()
    low, high = result.confidence_interval()
    assert low[0, 0] < 0 < 4 < result.values[0, 0] < high[0, 0]
    ranking = wrap_deployed_model(model, StableRanker).fit(X, y).explain([[1, 1]])
    assert (ranking.order.tolist(), ranking.n_verified[0]) == ([[0, 1]], 0)
    assert ranking.rank_interval[0].tolist() == [[1, 2], [1, 2]]
    # In a flagged row, the second feature's value is also far from the retrained models'.
    assert ranking.sign_verified[0].tolist() == [False, False]
    assert ranking.low[0, 0] < ranking.values[0, 0] < ranking.high[0, 0]


def count_boosting_rounds(booster):
    if isinstance(booster, XGBClassifier):
        return booster.get_booster().num_boosted_rounds()
    if isinstance(booster, CatBoostClassifier):
        return booster.tree_count_
    return booster.booster_.num_trees()


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "lightgbm parameter", "catboost"])
@pytest.mark.filterwarnings("ignore:The argument .eval_set. is deprecated")
def test_early_stopped_booster_is_retrained_with_its_best_round_count(library):
    X, y = make_numeric_data(n_rows=600)
    fit_params = {"X": X[:300], "y": y[:300], "eval_set": [(X[300:], y[300:])]}
    if library == "xgboost":
        model = XGBClassifier(early_stopping_rounds=3).fit(**fit_params, verbose=False)
        expected_round_count = model.best_iteration + 1
    elif library == "catboost":
        options = {"early_stopping_rounds": 3, "allow_writing_files": False, "verbose": 0}
        model = CatBoostClassifier(100, 0.5, 3, **options).fit(**fit_params)
        expected_round_count = model.tree_count_
    else:
        if library == "lightgbm":
            model = LGBMClassifier(verbose=-1)
            callbacks = [early_stopping(3, verbose=False)]
        else:
            model = LGBMClassifier(verbose=-1, early_stopping_rounds=3)
            callbacks = []
        model.fit(**fit_params, callbacks=callbacks)
        expected_round_count = model.best_iteration_
    retrained_models = (
        wrap_deployed_model(model, background=5).fit(X[:300], y[:300]).retrained_.estimators_
    )
    assert set(map(count_boosting_rounds, retrained_models)) == {expected_round_count}
    assert expected_round_count < 100


def test_search_is_retrained_with_its_best_parameters():
    X, y = make_people_frame()
    grid = {"logisticregression__C": [1e-6, 3]}
    search = GridSearchCV(add_encoder(LogisticRegression(max_iter=1000)), grid).fit(X, y)
    explainer = wrap_deployed_model(search).fit(X, y)
    (rescaled_c,) = {member[-1].C for member in explainer.retrained_.estimators_}
    assert rescaled_c == pytest.approx(3 * 299 / 149)  # one of the 300 rows is a duplicate
    assert_efficient(explainer.explain(X[:3]), search.predict_proba(X[:3])[:, 1])


def test_deployed_network_is_retrained_with_nonzero_member_std():
    X, y = make_numeric_data(n_features=4)
    net = make_classifier(make_sequential(widths=(4, 6, 2))).fit(X.astype("f4"), y)
    result = wrap_deployed_model(net, n_retrains=4).fit(X, y).explain(X[:3])
    assert_efficient(result, net.predict_proba(X[:3].astype("f4"))[:, 1], atol=1e-5)
    assert result.member_std.all()


@pytest.mark.parametrize("is_routing_enabled", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_sample_weight_and_groups_reach_retrained_models(is_routing_enabled, is_frozen):
    X, y = make_numeric_data("regression", n_rows=100)
    weights = 1 + np.arange(100) % 3 / 2
    groups = np.arange(100) % 10
    expected = Ridge().fit(X, y, sample_weight=weights)
    with config_context(enable_metadata_routing=is_routing_enabled):
        model = Ridge().set_fit_request(sample_weight=True) if is_routing_enabled else Ridge()
        model = FrozenEstimator(model.fit(X, y, weights)) if is_frozen else model
        explainer = ExplanationUncertainty(model, n_retrains=4)
        retrained = explainer.fit(X, y, sample_weight=weights, groups=groups).retrained_
    np.testing.assert_allclose(
        explainer.transform(X), expected.coef_ * (X - weights @ X / weights.sum())
    )
    rows = retrained.estimators_samples_[0]
    assert len(set(groups[rows])) == 5
    np.testing.assert_allclose(
        retrained.estimators_[0].coef_, Ridge().fit(X[rows], y[rows], 2 * weights[rows]).coef_
    )


class FixedRuleRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.is_fitted_ = True
        return self

    def predict(self, X):
        return X[:, 0]


def test_models_that_cannot_be_refitted_raise_with_reason():
    X, y = make_numeric_data(n_rows=100)
    calibrated = CalibratedClassifierCV(FrozenEstimator(LogisticRegression().fit(X, y)))
    for model, reason in [
        (FixedRuleRegressor(), "its fit changes nothing"),
        (calibrated, "holds a frozen model"),
        (make_pipeline(KMeans(90, n_init=1), Ridge()), "on half of these rows: .*n_clusters"),
    ]:
        with pytest.raises(ValueError, match=f"can be refitted, and this .* cannot.*{reason}"):
            wrap_deployed_model(model.fit(X, y)).fit(X, y)


def test_identical_retrained_models_are_accepted_for_noiseless_data():
    X = np.random.default_rng(0).integers(2, size=(200, 2))
    explainer = wrap_deployed_model(DecisionTreeRegressor().fit(X, X @ [1, 2])).fit(X, X @ [1, 2])
    assert explainer.explain(X[:1]).member_std.max() < 1e-12


def test_invalid_retraining_arguments_raise():
    X, y = make_numeric_data(n_rows=100)
    model = LogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match="n_retrains=8 fits clones of the model on X and y"):
        wrap_deployed_model(model).fit(X)
    with pytest.raises(ValueError, match="y must hold the model's classes"):
        wrap_deployed_model(model).fit(X, y + 1)
    with pytest.raises(ValueError, match="at least 4"):
        wrap_deployed_model(model, n_retrains=1).fit(X, y)
    for multi_model_estimator in (
        None,
        [Ridge(), LGBMRegressor()],
        UncertainEnsembleRegressor(Ridge()),
    ):
        with pytest.raises(ValueError, match="n_retrains is for one model"):
            ExplanationUncertainty(multi_model_estimator, n_retrains=5).fit(X, y)
    with pytest.raises(ValueError, match="set n_retrains"):
        wrap_deployed_model(model, n_retrains=0).fit(X).explain(X).confidence_interval(over="refit")


def test_deployed_model_supports_metrics_rankings_reports_and_importance(tmp_path):
    X, y = make_numeric_data("multiclass")
    model = LogisticRegression().fit(X, y)
    explainer = wrap_deployed_model(model).fit(X, y)
    result = explainer.explain(X[:40])
    ranker = wrap_deployed_model(model, StableRanker).fit(X, y)
    np.testing.assert_array_equal(result.target, model.predict(X[:40]))
    assert explainer.evaluate(X[:9]).efficiency.all()
    assert explainer.split_variance(X[:2]).model.all()
    assert 0 < explainer.score(X, y) < 1
    class_ranker = wrap_deployed_model(model, StableRanker, target=2).fit(X, y)
    assert class_ranker.explain_global(X).order[0, 0] == 0
    result.to_html(tmp_path / "report.html", ranking=ranker.explain(X[:40]))
    assert "own. It was trained" in (tmp_path / "report.html").read_text()
    result = explainer.explain_targets(X[:40])[2]
    bar_widths = [bar.get_width() for bar in result.importance(over="sampling").plot().ax_.patches]
    error_sum_of_squares = np.square(result.standard_error).sum(axis=0)
    signal_fraction = 1 - error_sum_of_squares / np.square(result.values).sum(axis=0)
    np.testing.assert_allclose(
        bar_widths, np.sort(np.abs(result.values).mean(axis=0) * signal_fraction**0.5)[::-1]
    )
    assert (
        result.importance().values <= np.abs(result.member_values.mean(axis=0)).mean(axis=0)
    ).all()


def test_global_rank_is_not_verified_when_deployed_and_retrained_models_disagree(monkeypatch):
    X, y = make_numeric_data("regression", n_rows=2000)
    model = LinearRegression().fit(X, y)
    assert wrap_deployed_model(model, StableRanker).fit(X, y).explain_global(X).n_verified > 0
    model.coef_[2] = 9
    # `fit` would otherwise raise for the edited model.
    monkeypatch.setattr(
        "sklearn_uxai._fitting.retraining.find_unexplained_distance", lambda *_: None
    )
    ranking = wrap_deployed_model(model, StableRanker).fit(X, y).explain_global(X)
    assert (ranking.order[0, 0], ranking.n_verified[0]) == (2, 0)


@pytest.mark.filterwarnings("ignore:The argument .eval_set. is deprecated")
def test_retraining_recovers_training_settings_or_raises(tmp_path):
    X, y = make_numeric_data(n_rows=600)
    XGBClassifier(n_estimators=7, max_depth=2).fit(X, y).save_model(tmp_path / "model.json")
    loaded = XGBClassifier()
    loaded.load_model(tmp_path / "model.json")
    with pytest.raises(ValueError, match="as after load_model"):
        wrap_deployed_model(loaded).fit(X, y)

    early_stopping_params = {
        "eval_set": [(X[300:], y[300:])],
        "callbacks": [early_stopping(2, verbose=False)],
    }
    wrapped = TransformedTargetRegressor(LGBMRegressor(verbose=-1)).fit(
        X[:300], y[:300], **early_stopping_params
    )
    retrained_model = (
        wrap_deployed_model(wrapped, background=3).fit(X[:300], y[:300]).retrained_.estimators_[0]
    )
    assert retrained_model.regressor_.n_estimators == wrapped.regressor_.best_iteration_ < 100

    X[:, 1] += 4
    model = LGBMClassifier(n_estimators=3, verbose=-1).fit(X, y, categorical_feature=[1])
    with pytest.raises(ValueError, match="Pass categorical_feature to fit"):
        wrap_deployed_model(model).fit(X, y)
    assert wrap_deployed_model(model).fit(X, y, categorical_feature=[1]).retrained_
