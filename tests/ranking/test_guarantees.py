import numpy as np
import pytest
from scipy.stats import binom, norm
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.neural_network import MLPClassifier

from sklearn_uxai import StableRanker, UncertainEnsembleRegressor, verify_ranking
from tests.datasets import make_numeric_data
from tests.marks import slow_param
from tests.ranking import scenarios
from tests.ranking.scenarios import (
    SCENARIOS,
    FunctionClassifier,
    FunctionRegressor,
    SamplingRanker,
    explain_without_budget_warning,
    mark_rank_errors,
)

ALPHA = 0.1


def assert_error_rate_within_alpha(has_error, alpha=ALPHA):
    assert np.sum(has_error) <= binom.ppf(0.999, len(has_error), alpha)


def simulate_sampling(scenario_name, model_class, guarantee):
    options = {"alpha": ALPHA, "guarantee": guarantee, "max_evaluations": 100_000}
    # 250 runs are enough to distinguish an error rate of 0.2 from 0.1.
    n_runs = 250 if scenario_name == "noisy tie" else 60
    return scenarios.simulate_scenario(SCENARIOS[scenario_name], model_class, n_runs, **options)


@pytest.mark.parametrize(
    ("scenario_name", "model_class", "guarantee"),
    [(scenario_name, FunctionClassifier, "order") for scenario_name in SCENARIOS]
    + [
        (pytest.param if scenario.n_verifiable_ranks else slow_param)(
            scenario_name, FunctionRegressor, "set"
        )
        for scenario_name, scenario in SCENARIOS.items()
    ],
)
def test_sampling_controls_error_rate_and_verifies_separated_ranks(
    scenario_name, model_class, guarantee
):
    has_error, n_verified = simulate_sampling(scenario_name, model_class, guarantee)
    assert_error_rate_within_alpha(has_error)
    n_verifiable_ranks = SCENARIOS[scenario_name].n_verifiable_ranks
    if guarantee == "order" or n_verifiable_ranks == 3:
        assert np.mean(n_verified >= n_verifiable_ranks) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario_name", "safeguard", "replacement"),
    [
        (
            "outliers determine order",
            "_statistics.ranks.RankComparison.compute_tail_variance",
            lambda *_: 0.0,
        ),
        (
            "noisy tie",
            "_tasks.ranking.sequential.compute_analysis_threshold",
            lambda alpha, _: norm.isf(alpha / 2),
        ),
    ],
    ids=["tail variance", "interim analysis correction"],
)
def test_error_rate_exceeds_alpha_without_each_safeguard(
    scenario_name, safeguard, replacement, monkeypatch
):
    monkeypatch.setattr(f"sklearn_uxai.{safeguard}", replacement)
    has_error, _ = simulate_sampling(scenario_name, FunctionClassifier, "order")
    with pytest.raises(AssertionError):
        assert_error_rate_within_alpha(has_error)


@pytest.mark.parametrize("method", ["rankshap", "sequential"])
def test_signed_ranking_verifies_well_separated_values_without_errors(method):
    scenario = SCENARIOS["well separated"]._replace(values=[0.09, -0.2, 0.05, 0.01, -0.05, -0.05])
    has_error, n_verified = scenarios.simulate_scenario(
        scenario, FunctionClassifier, 20, absolute=False, method=method
    )
    assert not has_error.any()
    assert n_verified.mean() > 2.9


@pytest.mark.parametrize("scenario_name", ["zero variance", "unequal variances", "exact tie"])
def test_rankshap_controls_error_rate_and_verifies_separated_ranks(scenario_name):
    options = {"alpha": ALPHA, "method": "rankshap", "max_evaluations": 50_000}
    has_error, n_verified = scenarios.simulate_scenario(
        SCENARIOS[scenario_name], FunctionRegressor, 60, **options
    )
    assert_error_rate_within_alpha(has_error)
    assert np.mean(n_verified >= SCENARIOS[scenario_name].n_verifiable_ranks) > 0.9


def test_slime_verifies_separated_rank_and_controls_error_rate_at_tie():
    background = np.array(np.meshgrid(*[[0.0, 1]] * 5)).reshape(5, -1).T
    model = FunctionRegressor(lambda X: X @ [1, 4, 2, 2, 0] + np.sin(9 * X.sum(axis=1))).fit()
    ranker = StableRanker(FrozenEstimator(model), method="slime", alpha=ALPHA, max_evaluations=8000)
    rankings = [
        explain_without_budget_warning(
            ranker.set_params(random_state=seed).fit(background).explain, background[-1:]
        )
        for seed in range(40)
    ]
    assert all(ranking.order[0, 0] == 1 and ranking.n_verified[0] >= 1 for ranking in rankings)
    assert_error_rate_within_alpha([ranking.n_verified[0] > 1 for ranking in rankings])


@pytest.mark.parametrize(
    ("is_global", "guarantee"),
    [(False, "order"), (False, "set"), (True, "order"), slow_param(True, "set")],
)
def test_over_data_controls_error_rate_across_training_sets(is_global, guarantee):
    slopes = np.array([2, 1, -1, 1, 0.0])
    has_error, n_verified = scenarios.simulate_training_sets(
        slopes, 60, is_global, alpha=ALPHA, guarantee=guarantee
    )
    assert_error_rate_within_alpha(has_error)
    if guarantee == "order":
        assert np.mean(n_verified >= 1) > 0.9


@pytest.mark.slow
def test_over_members_controls_error_rate_only_for_fixed_training_set():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 3))
    y = X @ [2, 1, 0] + rng.normal(size=100)
    # Each row is repeated with columns 1 and 2 swapped, so these columns have equal mean slopes.
    X = np.r_[X, X[:, [0, 2, 1]]]
    y = np.r_[y, y]
    ensemble = UncertainEnsembleRegressor(LinearRegression(), n_estimators=10)
    ranker = StableRanker(ensemble, over="members", alpha=ALPHA, background=np.zeros_like(X[:1]))
    verified_counts = [
        ranker.set_params(random_state=seed).fit(X, y).explain([[1, 1, 1]]).n_verified[0]
        for seed in range(100)
    ]
    assert min(verified_counts) == 1
    assert_error_rate_within_alpha(np.array(verified_counts) > 1)
    has_error, _ = scenarios.simulate_training_sets(np.array([1, 1, 0.0]), 40, over="members")
    assert has_error.mean() > 0.3


def test_global_ranking_controls_error_rate_across_row_samples():
    has_error, n_verified = scenarios.simulate_populations(200, alpha=ALPHA)
    assert_error_rate_within_alpha(has_error)
    assert n_verified.min() >= 1


@pytest.mark.filterwarnings("ignore:The members are identical")
@pytest.mark.parametrize("ranker_class", [StableRanker, SamplingRanker])
def test_identical_members_verify_no_rank_at_exact_tie(ranker_class):
    model, row, background = (
        SCENARIOS["exact tie"]
        ._replace(values=[0.05, 0.05, 0, 0, 0, 0])
        .build_game(FunctionRegressor)
    )
    ensemble = UncertainEnsembleRegressor(model, n_estimators=3, max_samples=1.0)
    ensemble.fit(background, background[:, 0])
    ranker = ranker_class(FrozenEstimator(ensemble), max_evaluations=20_000)
    rankings = [
        explain_without_budget_warning(
            ranker.set_params(random_state=seed).fit(background).explain, row
        )
        for seed in range(20)
    ]
    assert rankings[0].over == "members"
    assert not any(ranking.n_verified[0] for ranking in rankings)


def test_verified_ranks_rarely_conflict_across_seeds():
    X, y = make_numeric_data(n_rows=600, n_features=14)
    model = FrozenEstimator(MLPClassifier((8,), max_iter=100, random_state=0).fit(X, y))
    ranking_0, ranking_1 = (
        explain_without_budget_warning(
            StableRanker(model, max_evaluations=100_000, random_state=seed).fit(X).explain, X[:60]
        )
        for seed in range(2)
    )
    assert ranking_0.verified.mean() > 0.7
    is_conflict = ranking_0.verified & ranking_1.verified & (ranking_0.order != ranking_1.order)
    assert_error_rate_within_alpha(is_conflict.any(axis=1), alpha=0.1)


@pytest.mark.parametrize("guarantee", ["order", "set"])
@pytest.mark.parametrize("correlation", [0, 0.8])
def test_verify_ranking_controls_error_rate_with_high_variance_top_feature(guarantee, correlation):
    rng = np.random.default_rng(0)
    true_values = np.array([1.01, 1, 0.5, -0.5, 0])
    standard_errors = np.array([2, 0.01, 0.01, 0.01, 0.3])
    correlation_matrix = correlation + (1 - correlation) * np.eye(5)
    covariance = np.outer(standard_errors, standard_errors) * correlation_matrix
    options = {"alpha": ALPHA, "k": 2, "guarantee": guarantee}
    draws = rng.multivariate_normal(true_values, covariance, 1000)
    assert_error_rate_within_alpha(
        [mark_rank_errors(verify_ranking(x, covariance, **options), true_values)[0] for x in draws]
    )
    assert verify_ranking(1000 * true_values, covariance, **options).n_verified == 2
