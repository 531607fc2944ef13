import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier, metrics
from sklearn_uxai._statistics.cohorts import adjust_pvalues_holm, compute_rank_sum_test
from sklearn_uxai.explainers import KernelShap, SamplingShapley
from tests.datasets import add_encoder, make_numeric_data
from tests.ranking.scenarios import FunctionRegressor


def predict_with_interaction(X):
    """At (1, 1, 1), with a background of zeros, the Shapley values are 2, -1 and 4."""
    return 5 * X[:, 0] + 2 * X[:, 1] - 6 * X[:, 0] * X[:, 1] + 4 * X[:, 2]


# Monotonicity: adding features 1, 0, 2 in order changes the output by +2, -1, +4, and only the last
# change has the sign of its attribution.
# Faithfulness: masking each feature decreases the output by -1, -4, 4. Centered, the decreases are
# (-2, -11, 13) / 3 and the attributions are (1, -8, 7) / 3.
EXPECTED_METRICS = {
    "complexity": np.log(7) - 10 * np.log(2) / 7,
    "monotonicity": 1 / 3,
    "efficiency": 1,
    "faithfulness": 177 / np.sqrt(294 * 114),
}


def test_evaluate_equals_closed_form_metrics():
    models = [
        FrozenEstimator(FunctionRegressor(predict).fit())
        for predict in (predict_with_interaction, lambda X: 3 * predict_with_interaction(X))
    ]
    quality = ExplanationUncertainty(models).fit(np.zeros((1, 3))).evaluate(np.ones((1, 3)))
    assert {name: quality.mean(name) for name in EXPECTED_METRICS} == pytest.approx(
        EXPECTED_METRICS
    )
    assert quality.variance == pytest.approx((8 + 2 + 32) / 3)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
def test_metric_functions_equal_closed_form_metrics(container):
    values = [[2, -1, 4]]
    game_args = (
        lambda X: predict_with_interaction(np.asarray(X)),
        container([[1, 1, 1]]),
        [[0, 0, 0]],
    )
    actual = {
        "complexity": metrics.complexity(values)[0],
        "monotonicity": metrics.monotonicity(values, *game_args)[0],
        "efficiency": metrics.efficiency(values, [5], 0)[0],
        "faithfulness": metrics.faithfulness(values, *game_args)[0],
    }
    assert actual == pytest.approx(EXPECTED_METRICS)
    assert metrics.variance([values, [[6, -3, 12]]]) == pytest.approx(14)


@pytest.mark.parametrize(
    ("compute_metric", "message"),
    [
        (lambda: metrics.complexity([1, 2]), "2 non-empty dimension"),
        (lambda: metrics.variance([[[np.nan]]]), "NaN"),
        (lambda: metrics.efficiency([[1]], [1, 2], 0), "one entry for each"),
        (lambda: metrics.faithfulness([[1, 2]], np.sum, [[1]], [[1]]), "must be that of X"),
        (lambda: metrics.faithfulness([[1, 2]], np.abs, [[1, 2]], [[0, 0]]), "one finite number"),
    ],
)
def test_metric_functions_reject_invalid_input(compute_metric, message):
    with pytest.raises(ValueError, match=message):
        compute_metric()


def test_evaluate_uses_target_class_of_each_row_and_explainer_background():
    X, y = make_numeric_data("multiclass")
    explainer = ExplanationUncertainty([GaussianNB()], background=20, random_state=0).fit(X, y)
    quality = explainer.evaluate(X[:9])
    result = explainer.explain(X[:9])
    assert len(set(result.target)) > 1
    for i, target in enumerate(result.target):
        game_args = (
            lambda X, target=target: explainer.predict_proba(X)[:, target],
            X[[i]],
            explainer.background_,
        )
        assert quality.faithfulness[i] == pytest.approx(
            metrics.faithfulness(result.values[[i]], *game_args)[0]
        )
        assert quality.monotonicity[i] == metrics.monotonicity(result.values[[i]], *game_args)


@pytest.mark.parametrize(
    ("explainer", "expected_efficiency"),
    [("shapley", 1), ("kernel", 1), ("integrated_gradients", 1), ("smoothgrad", None), ("lime", 0)],
)
def test_evaluate_supports_every_explainer_on_dataframe(
    people_dataset, explainer, expected_efficiency
):
    X, y = people_dataset
    model = UncertainEnsembleClassifier(add_encoder(LogisticRegression()), n_estimators=3)
    quality = (
        ExplanationUncertainty(model, explainer=explainer, random_state=0)
        .fit(X, y)
        .evaluate(X[:40])
    )
    assert quality.mean("faithfulness") > 0.8
    assert expected_efficiency is None or quality.mean("efficiency") == pytest.approx(
        expected_efficiency, abs=0.05
    )
    pd.testing.assert_index_equal(quality.to_frame().index, X.index[:40])


def test_faithfulness_uses_gradient_baseline_or_conditional_game():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = FrozenEstimator(LogisticRegression().fit(X, X[:, 0] > 1))
    explainer = ExplanationUncertainty(model, explainer="integrated_gradients", background=X).fit(X)
    game_args = lambda X: model.predict_proba(X)[:, 1], X[:5], X.mean(axis=0, keepdims=True)
    np.testing.assert_allclose(
        explainer.evaluate(X[:5]).faithfulness,
        metrics.faithfulness(explainer.transform(X[:5]), *game_args),
    )

    X[:, 1] = X[:, 0] + X[:, 1] / 100
    model = FrozenEstimator(LinearRegression().fit(X, 5 * X[:, 0] + X[:, 2]))
    conditional_explainer = ExplanationUncertainty(
        model, explainer=KernelShap(conditional="gaussian")
    ).fit(X)
    # Feature 1 nearly duplicates feature 0, so conditional masking of feature 0 has no effect.
    assert conditional_explainer.evaluate([[2, 2, 1]]).faithfulness < -0.9


def test_cohort_comparison_notes_undefined_metrics_and_empty_cohorts():
    X, y = make_numeric_data()
    quality = ExplanationUncertainty([DummyClassifier()]).fit(X, y).evaluate(X[:5])
    assert np.isnan([quality.variance, quality.complexity, quality.faithfulness]).all()
    table = quality.compare_cohorts()
    assert table.p_adjusted.isna().all()
    assert "single member" in table.note["variance"]
    assert "every attribution is zero" in table.note["complexity"]
    assert table.note["efficiency"] == "no row is uncertain"


@pytest.fixture(scope="module")
def quality():
    X, y = make_numeric_data(n_rows=1000)
    model = UncertainEnsembleClassifier(XGBClassifier(n_estimators=10), n_estimators=10)
    explainer = ExplanationUncertainty(model, background="mean", random_state=0)
    return explainer.fit(X[:600], y[:600]).evaluate(X[600:])


def test_cohort_comparison_equals_scipy_mann_whitney_test(quality):
    table = quality.compare_cohorts()
    is_uncertain = quality.uncertain
    values = quality.complexity
    expected = stats.mannwhitneyu(
        values[is_uncertain], values[~is_uncertain], alternative="greater", method="asymptotic"
    )
    complexity_row = table.loc["complexity"]
    assert complexity_row.p_value == pytest.approx(expected.pvalue)
    assert complexity_row.effect_size == pytest.approx(
        2 * expected.statistic / (complexity_row.n_certain * complexity_row.n_uncertain) - 1
    )
    assert table.p_adjusted["variance"] < 0.001
    feature_table = quality.compare_cohorts(by_feature=True)
    np.testing.assert_allclose(
        feature_table.mean_uncertain, quality.feature_variance[is_uncertain].mean(axis=0)
    )


def test_unconfident_cohort_is_below_lower_tukey_threshold():
    X, y = make_numeric_data(n_rows=600)
    X[:, 0] += 3 * y
    explainer = ExplanationUncertainty(LogisticRegression(), background=5, random_state=0).fit(X, y)
    quality = explainer.evaluate(X)
    np.testing.assert_allclose(quality.confidence, explainer.estimator_.predict_confidence(X))
    lower_quartile, upper_quartile = np.quantile(quality.confidence, [0.25, 0.75])
    assert (
        np.mean(
            quality.unconfident
            == (quality.confidence < lower_quartile - 1.5 * (upper_quartile - lower_quartile))
        )
        > 0.98
    )
    assert (
        quality.compare_cohorts("confidence").n_uncertain["variance"]
        == quality.unconfident.sum()
        > 20
    )


def test_random_cohort_rejection_rate_is_at_most_alpha(quality):
    rng = np.random.default_rng(0)
    rejections = [
        (quality.compare_cohorts(rng.random(400) < 0.1).p_adjusted < 0.05).any() for _ in range(150)
    ]
    assert sum(rejections) <= stats.binom.ppf(0.99, 150, 0.05)


def test_rank_sum_test_is_not_significant_for_one_outlier_among_ties():
    values = (np.arange(1000) == 0).astype(float)
    _, p_value = compute_rank_sum_test(values, np.arange(1000) < 80)
    assert p_value == pytest.approx(0.08, abs=0.01)


def test_holm_adjustment_is_monotonic_and_ignores_nan():
    np.testing.assert_allclose(
        adjust_pvalues_holm(np.array([0.04, np.nan, 0.01, 0.03])), [0.06, np.nan, 0.03, 0.06]
    )


def test_split_variance_recovers_member_variance_of_exact_values():
    X, y = make_numeric_data("multiclass", n_features=8)
    ensemble = FrozenEstimator(
        UncertainEnsembleClassifier(GaussianNB(), max_samples=0.9, random_state=0).fit(X, y)
    )
    explainer = ExplanationUncertainty(
        ensemble, background=X[:20], explainer="exact", random_state=0
    )
    exact_variance = explainer.fit(X).explain(X[:10]).member_std ** 2
    np.testing.assert_allclose(explainer.split_variance(X[:10]).model, exact_variance)
    one_permutation_explainer = SamplingShapley(paired=False, max_permutations=1)
    variance_split = (
        explainer.set_params(explainer=one_permutation_explainer).fit(X).split_variance(X[:10])
    )
    assert variance_split.total.sum() > 1.1 * exact_variance.sum()
    assert variance_split.model.sum() == pytest.approx(exact_variance.sum(), rel=0.06)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("binary", {}),
        ("multiclass", {}),
        ("multiclass", {"output": "raw"}),
        ("binary", {"output": "raw", "target": 0}),
    ],
)
def test_metrics_from_extracted_trees_equal_black_box_metrics(task, options, monkeypatch):
    X, y = make_numeric_data(task)
    explainer = ExplanationUncertainty(
        [XGBClassifier(n_estimators=9)], **options, random_state=0
    ).fit(X, y)
    extracted_quality = explainer.evaluate(X[:70])
    monkeypatch.setattr("sklearn_uxai._shapley.kernels.tree_coalitions.MAX_PLAYERS", 0)
    black_box_quality = explainer.evaluate(X[:70])
    np.testing.assert_allclose(
        extracted_quality.faithfulness, black_box_quality.faithfulness, atol=1e-5
    )
    np.testing.assert_array_equal(extracted_quality.monotonicity, black_box_quality.monotonicity)
