"""P-values and rank intervals of importance, among many features."""

import itertools
import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty, load
from sklearn_uxai._statistics.importance_ranks import bound_null_count
from sklearn_uxai._statistics.resampling import ResamplingDesign
from tests.summaries.known_attributions import make_attributions

N_PAIRS = 15
PAIRED_DESIGN = ResamplingDesign(
    np.full(2 * N_PAIRS, 1 / (2 * N_PAIRS)),
    max_inference_scope="data",
    data_factor=1.0,
    pair_fraction=0.5,
    pair_ratio=0.0,
)


def make_linear_attributions(slopes, half_differences, design=PAIRED_DESIGN):
    """Return the result of pairs of members whose slopes are `slopes ± half_differences`."""
    member_slopes = np.stack([slopes + half_differences, slopes - half_differences], axis=1)
    feature_values = np.resize([1.0, -1.0], 10)[:, None]
    member_values = member_slopes.reshape(2 * N_PAIRS, 1, -1) * feature_values
    return make_attributions(
        member_values.mean(axis=0), member_values=member_values, retraining=design
    )


def simulate_importances(true_slopes, n_runs, design=PAIRED_DESIGN):
    """Return importances of a linear model whose slopes have a standard error of 1."""
    errors = np.random.default_rng(0).normal(size=(n_runs, 1 + N_PAIRS, len(true_slopes)))
    return [
        make_linear_attributions(true_slopes + x[0], x[1:], design).importance() for x in errors
    ]


@cache
def explain_wide_data(model_name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 2000))
    y = 3 * X[:, 0] + rng.normal(size=150)
    model = {"lasso": Lasso(alpha=0.3), "ridge": Ridge(alpha=100)}[model_name]
    return ExplanationUncertainty(model, random_state=0).fit(X, y).explain(X[:60])


def test_pvalues_of_linear_model_equal_student_test():
    rng = np.random.default_rng(0)
    slopes = np.array([8, 4, -3, 2, 0.1])
    half_differences = rng.normal(size=(N_PAIRS, 5))
    importance = make_linear_attributions(slopes, half_differences).importance()
    t_values = np.abs(slopes) / np.sqrt(np.square(half_differences).mean(axis=0))
    expected = np.where(t_values > 1, 2 * stats.t.sf(t_values, N_PAIRS), 1)
    np.testing.assert_allclose(importance.pvalues, expected)
    # Benjamini and Hochberg's definition.
    ranks = stats.rankdata(expected)
    expected_qvalues = [min(1, (expected * 5 / ranks)[expected >= p].min()) for p in expected]
    np.testing.assert_allclose(importance.to_frame().qvalue.sort_index(), expected_qvalues)
    np.testing.assert_array_equal(importance[[3, 1]].qvalues, importance.qvalues[[3, 1]])


@pytest.mark.parametrize("pair_ratio", [0.0, 0.8])
def test_qvalues_hold_false_discovery_rate_and_find_strong_features(pair_ratio):
    """With a `pair_ratio` of 0.8, the design's factor is too small for these linear features."""
    true_slopes = np.append(np.full(5, 8.0), np.zeros(295))
    design = replace(PAIRED_DESIGN, pair_ratio=pair_ratio)
    importances = simulate_importances(true_slopes, 40, design)
    is_found = np.array([x.qvalues <= 0.1 for x in importances])
    false_fractions = is_found[:, 5:].sum(axis=1) / is_found.sum(axis=1)
    assert false_fractions.mean() <= 0.1 + 2 * stats.sem(false_fractions)
    assert is_found[:, :5].mean() > 0.95


@pytest.mark.parametrize("model_name", ["lasso", "ridge"])
def test_dominant_feature_among_2000_is_found_and_ranks_in_top_ten(model_name):
    """Ridge members have half of a full fit's slopes, so its ranks need the separate candidates."""
    importance = explain_wide_data(model_name).importance()
    assert np.flatnonzero(importance.qvalues <= 0.05).tolist() == [0]
    assert importance.rank_interval[0, 1] <= 10
    assert (importance.rank_interval[1:, 1] == 2000).mean() > 0.95
    assert (importance.pvalues[1:] <= 0.01).mean() < 0.02


def test_reference_model_can_veto_pvalue_and_rank():
    result = explain_wide_data("lasso")
    importance = replace(result, reference_values=np.zeros_like(result.values)).importance()
    assert importance.pvalues[0] > 0.05
    assert importance.rank_interval[0, 1] > 1000


def test_useless_rare_flags_are_not_significant_where_members_agree():
    """No flagged row has the rare outcome, so all members find the same negative slope."""
    rng = np.random.default_rng(0)
    X = (np.arange(400)[:, None] // 12 == np.arange(5)).astype(float)
    y = np.append(np.zeros(60), rng.random(340) < 0.08)
    result = ExplanationUncertainty(LinearRegression(), block_size=1, random_state=0)
    result = result.fit(np.column_stack([X, rng.normal(size=400)]), y).explain(
        np.column_stack([X, rng.normal(size=400)])
    )
    assert result.importance().pvalues.min() > 0.05
    design = replace(result.retraining, noise_variance=np.nan)
    assert replace(result, retraining=design).importance().pvalues.min() < 0.001


def test_rounding_error_and_sampling_error_are_not_effects():
    result = make_linear_attributions(np.array([1, 1e-17, 0]), np.zeros((N_PAIRS, 3)))
    np.testing.assert_allclose(result.importance().pvalues, [0, 1, 1], atol=1e-12)
    noisy_result = replace(result, standard_error=np.ones_like(result.values))
    assert noisy_result.importance().pvalues.tolist() == [1, 1, 1]


def test_pvalues_serve_deployed_models_subgroups_and_interactions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = 2 * np.sign(X[:, 0]) * (1 + np.sign(X[:, 1]) / 2) + 0.3 * rng.normal(size=600)
    model = FrozenEstimator(DecisionTreeRegressor(max_depth=3, random_state=0).fit(X, y))
    explainer = ExplanationUncertainty(model, n_retrains=20, background=20, random_state=0)
    result = explainer.fit(X, y).explain(X[:100])
    by_subgroup = result.importance(np.arange(100) % 2)
    assert (by_subgroup.qvalues < 0.05).tolist() == [[True, True, False]] * 2
    pairs = explainer.explain_interactions(X[:100]).importance()
    assert pairs.feature_names[pairs.qvalues < 0.05].tolist() == ["x0 × x1"]


def test_pvalues_raise_without_interval_over_new_data():
    result = make_linear_attributions(np.ones(2), np.ones((N_PAIRS, 2)))
    stored_importance = load(Path(__file__).parents[1] / "results/version_3/importance.npz")
    for importance, message in [
        (result[:4].importance(), "too few rows"),
        (make_attributions(result.values).importance(), "Nothing was retrained"),
        (result.importance(over="sampling"), "got over='sampling'"),
        (result.importance(over="members"), "got over='members'"),
        (result.importance().compare(result.importance(over="members")), "got over='members'"),
        (pickle.loads(pickle.dumps(stored_importance)), "earlier release"),
    ]:
        for name in ("pvalues", "qvalues"):
            with pytest.raises(ValueError, match=message):
                getattr(importance, name)
        assert not {"pvalue", "qvalue"} & set(importance.to_frame())


def test_null_count_bound_equals_closed_testing_with_simes():
    def is_rejected(pvalues):
        return (np.sort(pvalues) <= 0.05 * np.arange(1, len(pvalues) + 1) / len(pvalues)).any()

    # Multiples of 1/64 are exact in binary, and lie just below every threshold of Simes' test.
    fractions = np.arange(1, 65) / 64
    rng = np.random.default_rng(0)
    for pvalues in rng.choice([0.0001, 0.004, 0.011, 0.021, 0.032, 0.048, 0.5], size=(60, 5)):
        expected = max(
            count
            for count in range(6)
            for subset in itertools.combinations(pvalues, count)
            if not count or not is_rejected(subset)
        )
        unresolved_counts = (pvalues > 0.05 * fractions[:, None]).sum(axis=1, keepdims=True)
        assert bound_null_count(unresolved_counts, fractions, 5).tolist() == [expected]


@pytest.mark.parametrize("tied_count", [2, 40])
def test_rank_intervals_contain_all_ranks_of_tied_features(tied_count):
    importances = simulate_importances(np.append(np.full(tied_count, 20.0), [0, 0]), 200)
    intervals = np.array([x.rank_interval[0] for x in importances])
    error_count = ((intervals[:, 0] > 1) | (intervals[:, 1] < tied_count)).sum()
    assert error_count <= stats.binom.ppf(0.99, 200, 0.05)
    assert (intervals[:, 1] <= tied_count).all()


def test_leader_rank_needs_no_correction_for_number_of_features():
    """The lead is 3.5 standard errors of a difference. Bonferroni's threshold would be 5.9."""
    slopes = np.append(25.0, np.full(999, 20.0))
    half_differences = np.random.default_rng(0).normal(size=(N_PAIRS, 1000))
    half_differences /= np.sqrt(np.square(half_differences).mean(axis=0))
    importance = make_linear_attributions(slopes, half_differences).importance()
    assert importance.rank_interval[0].tolist() == [1, 1]


@pytest.mark.parametrize("slopes", [[0.0], [3.0], [0.0, 0.0, 0.0], [3.0, 3.0, 3.0]])
def test_exact_ties_and_single_features_get_every_rank(slopes):
    importance = make_linear_attributions(np.array(slopes), np.zeros((N_PAIRS, 1))).importance()
    assert importance.rank_interval.tolist() == [[1, len(slopes)]] * len(slopes)
    assert (importance.qvalues < 0.05).tolist() == [slope > 0 for slope in slopes]
