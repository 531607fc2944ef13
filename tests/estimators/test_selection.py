import pickle

import numpy as np
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import brier_score_loss, d2_log_loss_score, log_loss, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, RandomizedSearchCV, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
    make_explanation_scorer,
    most_stable,
    variance_curve,
)
from sklearn_uxai.explainers import Shapley
from tests.datasets import add_encoder, make_numeric_data

ENSEMBLE = UncertainEnsembleClassifier(GaussianNB(), n_estimators=3, random_state=0)
METRIC_NAMES = ["stability", "variance", "complexity", "monotonicity", "efficiency", "faithfulness"]


def compute_neg_max_std(attributions):
    return -attributions.member_std.max()


def test_scorer_returns_metrics_signed_so_that_greater_is_better():
    X, y = make_numeric_data(n_rows=150)
    explainer = ExplanationUncertainty(ENSEMBLE, background=9).fit(X, y)
    scorer = pickle.loads(
        pickle.dumps(make_explanation_scorer([*METRIC_NAMES, compute_neg_max_std, "neg_log_loss"]))
    )
    result = explainer.explain(X)
    quality = explainer.evaluate(X)
    expected = {
        name: sign * quality.mean(name)
        for name, sign in zip(METRIC_NAMES[1:], [-1, -1, 1, 1, 1], strict=True)
    }
    expected |= {"stability": result.stability, "compute_neg_max_std": compute_neg_max_std(result)}
    assert scorer(explainer, X, y) == pytest.approx(
        expected | {"neg_log_loss": -log_loss(y, explainer.predict_proba(X))}
    )


def test_multimetric_scorer_explains_rows_once():
    batch_sizes = []

    class CountingShapley(Shapley):
        def prepare(self, game):
            solver = super().prepare(game)
            solve = solver.estimate_conditional_attributions

            def solve_and_record(batch):
                batch_sizes.append(len(batch))
                return solve(batch)

            solver.estimate_conditional_attributions = solve_and_record
            return solver

    X, y = make_numeric_data()
    scorer = make_explanation_scorer(METRIC_NAMES, explainer=CountingShapley(), background=5)
    scorer(clone(ENSEMBLE).fit(X, y), X, y)
    assert sum(batch_sizes) == 200


@pytest.mark.parametrize("options", [{}, {"background": 5, "output": "raw"}])
@pytest.mark.parametrize(
    "final_step",
    [
        ENSEMBLE,
        ExplanationUncertainty(ENSEMBLE, random_state=0),
        StableRanker(ENSEMBLE, random_state=0),
        ExplanationUncertainty([GaussianNB(), LogisticRegression()], random_state=0),
    ],
    ids=["ensemble", "explainer", "ranker", "list"],
)
def test_scorer_supports_every_estimator_in_nested_pipelines(final_step, options):
    X, y = make_numeric_data()
    model = make_pipeline(StandardScaler(), make_pipeline(final_step))
    scores = cross_validate(
        model, X, y, scoring=make_explanation_scorer(**options), cv=2, error_score="raise"
    )
    assert ((scores["test_score"] > 0.3) & (scores["test_score"] < 1)).all()


@pytest.mark.slow
def test_randomized_search_on_frame_is_independent_of_n_jobs(people_dataset):
    def run_search(n_jobs):
        scoring = {"loss": "neg_log_loss", "stability": make_explanation_scorer()}
        grid = {"uncertainensembleclassifier__estimator__var_smoothing": [1e-9, 1e-4, 1e-3, 1e3]}
        options = {"n_iter": 4, "cv": 2, "n_jobs": n_jobs, "random_state": 0}
        return RandomizedSearchCV(
            add_encoder(ENSEMBLE), grid, scoring=scoring, refit=most_stable(), **options
        ).fit(*people_dataset)

    serial_search = run_search(1)
    parallel_search = run_search(2)
    np.testing.assert_allclose(
        serial_search.cv_results_["mean_test_stability"],
        parallel_search.cv_results_["mean_test_stability"],
    )
    assert serial_search.best_index_ == parallel_search.best_index_ != 3


@pytest.mark.parametrize("is_routing_enabled", [False, True])
@pytest.mark.parametrize("is_dict_scoring", [False, True])
def test_scorer_supports_sample_weight_and_groups_in_search(is_routing_enabled, is_dict_scoring):
    X, y = make_numeric_data()
    weights = 1 + 5 * y
    scoring = make_explanation_scorer(["neg_log_loss", "stability"])
    with config_context(enable_metadata_routing=is_routing_enabled):
        model = (
            GaussianNB().set_fit_request(sample_weight=True) if is_routing_enabled else GaussianNB()
        )
        if is_dict_scoring:
            scoring = {
                "stability": make_explanation_scorer(),
                "neg_log_loss": make_explanation_scorer("efficiency"),
            }
        search = GridSearchCV(
            ENSEMBLE, {"estimator": [model]}, scoring=scoring, refit=most_stable(), cv=GroupKFold(2)
        )
        search.set_params(
            estimator=clone(ENSEMBLE).set_params(estimator=model), error_score="raise"
        )
        search.fit(X, y, sample_weight=weights, groups=np.arange(300) % 10)
    assert 0 < search.cv_results_["mean_test_stability"][0] < 1
    assert search.best_estimator_.predict_proba(X)[:, 1].mean() > 0.55


@pytest.mark.filterwarnings("ignore:.*(identical|NaN|non-finite)")
@pytest.mark.parametrize("selection_rule", ["score", "most_stable"])
def test_search_does_not_select_underfitted_models_or_identical_members(selection_rule):
    models = [DummyRegressor(), DecisionTreeRegressor(max_depth=1), Ridge(1e6), LinearRegression()]
    grid = {"estimator__estimator": models, "estimator__max_samples": [0.5, 0.99, 1.0]}
    explainer = ExplanationUncertainty(
        UncertainEnsembleRegressor(n_estimators=8), background=9, random_state=0
    )
    options = {}
    if selection_rule == "most_stable":
        options = {"scoring": make_explanation_scorer(["r2", "stability"]), "refit": most_stable()}
    X, y = make_numeric_data("regression", n_rows=600)
    search = GridSearchCV(explainer, grid, cv=3, **options).fit(X, np.log(y))
    assert search.best_index_ in (9, 10)


def test_most_stable_selects_within_one_standard_error_of_best_score():
    cv_results = {
        "mean_test_r2": np.array([0.8, 0.71, 0.69, 0.99, np.nan]),
        "split0_test_r2": [0.7, 0, 0, 0, 0],
        "split1_test_r2": [0.9, 0, 0, 0, 0],
        "mean_test_stability": np.array([0.1, 0.2, 0.9, np.nan, 1]),
    }
    assert [most_stable(within=x)(cv_results) for x in (None, 0, 0.2)] == [1, 0, 2]
    with pytest.warns(UserWarning, match="so performance='r2' decides"):
        assert most_stable()(cv_results | {"mean_test_stability": np.full(5, np.nan)}) == 3
    with pytest.raises(ValueError, match="Every candidate has NaN"):
        most_stable()(cv_results | {"mean_test_r2": np.full(5, np.nan)})
    with pytest.raises(ValueError, match=r"which are \['r2', 'stability'\]"):
        most_stable("auc")(cv_results)


def test_undefined_metrics_warn_with_reason():
    X, y = make_numeric_data()
    model = GaussianNB().fit(X, y)
    with pytest.warns(UserWarning, match="single member"):
        score = ExplanationUncertainty(FrozenEstimator(model)).fit(X).score(X, y)
    assert score == pytest.approx(d2_log_loss_score(y, model.predict_proba(X)) - 2)
    with pytest.warns(UserWarning, match="every attribution is zero"):
        assert np.isnan(make_explanation_scorer("complexity")(DummyClassifier().fit(X, y), X, y))


@pytest.mark.parametrize(
    ("metric", "options"),
    [("beauty", {}), ([], {}), ([compute_neg_max_std] * 2, {}), ("stability", {"colour": 1})],
)
def test_invalid_scorer_arguments_raise(metric, options):
    with pytest.raises(ValueError, match=r"metric|Invalid parameter"):
        make_explanation_scorer(metric, **options)


def test_variance_curve_fits_each_member_once():
    fit_row_counts = []

    class CountingLogisticRegression(LogisticRegression):
        def fit(self, X, y):
            fit_row_counts.append(len(y))
            return super().fit(X, y)

    X, y = make_numeric_data()
    y = np.array(["a", "b"])[y]
    options = {"max_samples": [0.25, 0.75], "random_state": 0, "background": X[:9]}
    curve = variance_curve(CountingLogisticRegression(), X, y, n_estimators=[3, 10], **options)
    assert fit_row_counts == [240] + [60] * 10 + [240] + [180] * 10  # with a reference model
    assert curve.variance[0, 1] > 4 * curve.variance[1, 1]
    small_curve = variance_curve(LogisticRegression(), X, y, n_estimators=[3], **options)
    np.testing.assert_allclose(curve.to_frame().query("n_estimators == 3"), small_curve.to_frame())


def test_variance_curve_accepts_pipeline_ending_in_ensemble(people_dataset):
    curve_grid = {"n_estimators": [2, 4], "max_samples": [0.5]}
    curve = variance_curve(
        add_encoder(ENSEMBLE), *people_dataset, **curve_grid, background=5, random_state=0
    )
    assert curve.feature_variance.shape == (1, 2, 4)
    assert curve.scores.min() > 0.6


def test_metric_list_accepts_scorer_objects():
    X, y = make_numeric_data()
    brier_scorer = make_scorer(
        brier_score_loss, response_method="predict_proba", greater_is_better=False
    )
    ensemble = UncertainEnsembleClassifier(LogisticRegression(), n_estimators=4).fit(X, y)
    scores = make_explanation_scorer([brier_scorer, "stability"])(ensemble, X, y)
    expected = -np.mean((ensemble.predict_proba(X)[:, 1] - y) ** 2)
    assert scores["neg_brier_score_loss"] == pytest.approx(expected)


def test_scorer_retrains_single_model_on_scored_rows():
    X, y = make_numeric_data()
    model = LogisticRegression().fit(X, y)
    explainer = ExplanationUncertainty(FrozenEstimator(model), n_retrains=4, random_state=0)
    expected = explainer.fit(X[:150], y[:150]).explain(X[:150]).stability
    scorer = make_explanation_scorer("stability", n_retrains=4)
    assert scorer(model, X[:150], y[:150]) == pytest.approx(expected)
    # With C=0.01, a refit on 30 rows does not reproduce the model. The scorer must not raise.
    assert 0 < scorer(LogisticRegression(C=0.01).fit(X, y), X[:30], y[:30]) < 1
