"""Sign verification, rank intervals, and rankings that are restricted to one direction."""

from itertools import product

import numpy as np
import pytest
from scipy import stats
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression

from sklearn_uxai import StableRanker, verify_ranking
from tests.datasets import make_numeric_data
from tests.ranking.scenarios import SamplingRanker, explain_without_budget_warning
from tests.reference import enumerate_shapley_values, make_output_function

SLOPES = np.array([1, -1, 0.95, 0.4, 0, 0, -0.05])
ROW = np.ones((1, 7))
ORIGIN = np.zeros((1, 7))


def rank_on_new_training_set(seed, **options):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 7))
    ranker = StableRanker(
        LinearRegression(), background=ORIGIN, random_state=seed, alpha=0.1, **options
    )
    return ranker.fit(X, X @ SLOPES + rng.normal(size=300)).explain(ROW)


@pytest.mark.slow
def test_signs_and_rank_intervals_are_valid_when_ranks_are_unverified():
    rankings = [rank_on_new_training_set(seed) for seed in range(80)]
    max_error_count = stats.binom.ppf(0.999, 80, 0.1)
    signs = np.array([np.sign(x.values[0]) * x.sign_verified[0] for x in rankings])
    assert ((signs != 0) & (signs != np.sign(SLOPES))).any(axis=1).sum() <= max_error_count
    best_ranks, worst_ranks = np.transpose([x.rank_interval[0] for x in rankings], (2, 0, 1))
    true_min_ranks, true_max_ranks = (
        stats.rankdata(-np.abs(SLOPES), method) for method in ("min", "max")
    )
    assert ((best_ranks > true_min_ranks) | (worst_ranks < true_max_ranks)).sum(
        axis=0
    ).max() <= max_error_count
    assert np.mean([x.n_verified for x in rankings]) < 0.3
    assert (signs[:, :4] != 0).mean() > 0.95
    assert np.median(worst_ranks, axis=0)[:3].tolist() == [3, 3, 3]


@pytest.mark.slow
def test_direction_controls_rate_of_verifying_opposite_sign_features():
    rankings = [rank_on_new_training_set(seed, direction="negative", k=3) for seed in range(80)]
    error_count = sum((SLOPES[x.order[x.verified]] >= 0).any() for x in rankings)
    assert error_count <= stats.binom.ppf(0.999, 80, 0.1)
    assert all(x.order[0, 0] == 1 and x.n_verified[0] for x in rankings)
    assert all((x.values[0, x.order[x.order >= 0]] < 0).all() for x in rankings)


@pytest.mark.parametrize(
    ("direction", "guarantee"), [*product(["positive", "negative"], ["order", "set"])]
)
@pytest.mark.parametrize("ranker_class", [StableRanker, SamplingRanker])
@pytest.mark.parametrize("k", [2, 5])
def test_directed_ranks_match_enumeration(direction, guarantee, ranker_class, k):
    X, y = make_numeric_data()
    model = GradientBoostingClassifier(n_estimators=20, random_state=0).fit(X, y)
    options = {"direction": direction, "guarantee": guarantee, "max_evaluations": 30_000}
    ranker = ranker_class(
        FrozenEstimator(model), k=k, background=X[:20], random_state=0, **options
    ).fit(X)
    ranking = explain_without_budget_warning(ranker.explain, X[:40])
    sign = 1 if direction == "positive" else -1
    directed_values = sign * enumerate_shapley_values(make_output_function(model), X[:40], X[:20])
    ranks = np.where(directed_values > 0, stats.rankdata(-directed_values, axis=1), 0)
    expected = ranks if guarantee == "order" else np.where((ranks > 0) & (ranks <= k), k, 0)
    np.testing.assert_array_equal(ranking.ranks, np.where(ranking.ranks, expected, 0))
    np.testing.assert_array_equal(
        explain_without_budget_warning(ranker.transform, X[:40]), ranking.ranks
    )
    if ranker_class is StableRanker:
        n_matching_sign = np.minimum((directed_values > 1e-9).sum(axis=1), k)
        np.testing.assert_array_equal((ranking.order >= 0).sum(axis=1), n_matching_sign)
        expected_n_verified = (
            n_matching_sign if guarantee == "order" else np.where(n_matching_sign == k, k, 0)
        )
        np.testing.assert_array_equal(ranking.n_verified, expected_n_verified)
        assert len(ranking.to_frame()) == n_matching_sign.sum()
    elif guarantee == "order":
        assert ranking.n_verified.mean() > 0.8


def test_row_without_feature_in_direction_has_empty_ranking():
    model = FrozenEstimator(LinearRegression().fit(np.eye(3) - 1 / 4, [1, 2, 4]))
    ranker = StableRanker(model, direction="positive", background=np.zeros((1, 3))).fit(np.eye(3))
    ranking = ranker.explain(-np.sign(model.coef_)[None])
    assert (ranking.order.tolist(), ranking.blocking.tolist()) == ([[-1] * 3], [[-1, -1]])
    assert ranking.to_frame().empty
    assert ranking.plot().ax_.get_title() == "No feature has a positive effect"
    with pytest.raises(ValueError, match="direction must be"):
        ranker.set_params(direction="up").fit(np.eye(3))


@pytest.mark.parametrize("seed", range(20))
def test_rank_intervals_of_exact_values_span_tied_ranks(seed):
    values = np.random.default_rng(seed).integers(-4, 5, size=9).astype(float)
    is_absolute = bool(seed % 2)
    ranking = verify_ranking(values, np.zeros(9), absolute=is_absolute)
    scores = np.abs(values) if is_absolute else values
    expected = [stats.rankdata(-scores, method) for method in ("min", "max")]
    np.testing.assert_array_equal(ranking.rank_interval[0].T, expected)
    np.testing.assert_array_equal(ranking.sign_verified[0], values != 0)


def test_ranking_table_starts_with_verification_columns_and_is_consistent():
    table = rank_on_new_training_set(0).to_frame()
    assert list(table)[:7] == [
        "rank", "feature", "verified", "sign_verified", "best_rank", "worst_rank", "replication",
    ]  # fmt: skip
    assert (table.feature_value == 1).all()
    assert ((table.low < table.value) & (table.value < table.high)).all()
    assert table.replication.is_monotonic_decreasing
