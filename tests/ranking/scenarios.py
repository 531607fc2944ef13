"""Games that are hard to rank, with known Shapley values. The benchmarks run more repetitions."""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression

from sklearn_uxai import StableRanker, UncertainEnsembleRegressor
from sklearn_uxai._shapley.backends.black_box import BlackBoxBackend
from sklearn_uxai._shapley.plan import Plan
from sklearn_uxai._tasks.ranking.method import RankingMethod
from sklearn_uxai._tasks.ranking.sampling import AnalysisSchedule
from sklearn_uxai._tasks.ranking.sequential import SequentialProcedure
from tests.reference import enumerate_shapley_values

# True values that differ by less than this differ by rounding error only.
TIE_TOLERANCE = 1e-12


def make_black_box_plan(game):
    backend = BlackBoxBackend(game, list(range(game.n_members)))
    return Plan([], [backend], enumerates_cheap_rows=False)


class SamplingMethod(RankingMethod):
    def prepare_solver(self, game, design):
        if self.name != "sequential":
            return super().prepare_solver(game, design)
        schedule = AnalysisSchedule(game, make_black_box_plan(game), self.max_evaluations)
        return SequentialProcedure(
            schedule, self.criterion, design, design.resolve_scope(self.over)
        )


class SamplingRanker(StableRanker):
    """Never enumerates coalitions or extracts a model, so that the sampling itself is tested."""

    def _create_method(self, n_features):
        return SamplingMethod(**vars(super()._create_method(n_features)))


class FunctionRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, function=None):
        self.function = function

    def fit(self, X=None, y=None):
        self.fitted_ = True
        return self

    def predict(self, X):
        return self.function(X)


class FunctionClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, function=None):
        self.function = function

    def fit(self, X=None, y=None):
        self.classes_ = np.arange(2)
        return self

    def predict_proba(self, X):
        return np.c_[1 - self.function(X), self.function(X)]


def compute_oscillation(X):
    return 0.1 * np.sin(2 * X.sum(axis=1))


class Scenario(NamedTuple):
    """A nonlinear term, plus linear terms that make the Shapley values equal `values`.

    The nonlinear term is the source of sampling variance.
    """

    nonlinear_term: object
    values: list
    n_background: int = 50
    n_verifiable_ranks: int = 0  # the number of top ranks that the test is expected to verify

    def build_game(self, model_class):
        """Return the fitted model, the row to explain and the background."""
        rng = np.random.default_rng(0)
        background = rng.uniform(-1, 1, (self.n_background, 6))
        row = np.full((1, 6), 1.5)
        slopes = self.values - enumerate_shapley_values(self.nonlinear_term, row, background)[0]
        slopes /= row[0] - background.mean(axis=0)
        model = model_class(lambda X: 0.3 + self.nonlinear_term(X) + X @ slopes).fit()
        return model, row, background


def compute_high_frequency_noise(X):
    """Return noise in features 0 and 1 that neither strata nor shared coalitions cancel."""
    return 0.1 * np.sin(X[:, :2] * [40, 50] * X[:, 2:].prod(axis=1, keepdims=True)).sum(axis=1)


def make_step_function(outlier_fraction):
    """Return a step function that is nonzero on about `outlier_fraction` of the background."""
    return lambda X: 0.5 * (X[:, 1] < -1 + 2 * outlier_fraction)


SCENARIOS = {
    "well separated": Scenario(
        compute_oscillation, [0.09, -0.06, 0.03, 0.005, 0, 0], n_verifiable_ranks=3
    ),
    "well separated, large background": Scenario(
        compute_oscillation,
        [0.09, -0.06, 0.03, 0.005, 0, 0],
        n_background=1000,
        n_verifiable_ranks=3,
    ),
    "exact tie": Scenario(
        compute_oscillation, [0.09, 0.05, -0.05, 0.05, 0.01, 0], n_verifiable_ranks=1
    ),
    "near ties": Scenario(
        compute_oscillation, [0.0503, 0.0502, 0.0501, 0.05, 0.0499, 0.0498], n_background=1000
    ),
    "near zero": Scenario(compute_oscillation, [3e-4, -2e-4, 1e-4, -1e-4, 0, 0]),
    "unequal variances": Scenario(
        lambda X: 0.2 * np.sin(3 * X[:, 0] * X[:, 4] * X[:, 5]), [0.0501, 0.05, 0.04, 0.03, 0, 0]
    ),
    "zero variance": Scenario(
        lambda X: np.zeros(len(X)), [0.09, 0.05, 0.05, 0.05, 0, 0], n_verifiable_ranks=1
    ),
    "rare outliers": Scenario(
        make_step_function(0.002), [0.0502, 0.05, 0.0499, 0.0498, 0, 0], n_background=1000
    ),
    # Until one of the two outlier background rows is sampled, feature 1 appears to rank first.
    "outliers determine order": Scenario(
        make_step_function(0.002), [0.0015, 0.001, 0, 0, 0, 0], n_background=1000
    ),
    "noisy tie": Scenario(
        compute_high_frequency_noise, [0.05, 0.05, 0, 0, 0, 0], n_background=1000
    ),
    "occasional outliers": Scenario(
        make_step_function(0.01), [0.0502, 0.05, 0.0499, 0.0498, 0, 0], n_background=1000
    ),
}


def mark_rank_errors(ranking, true_values):
    """Return whether each row has a verified rank that is false or tied in `true_values`."""
    scores = np.abs(true_values) if ranking.absolute else true_values
    scores = np.broadcast_to(scores, ranking.values.shape)
    is_set = ranking.guarantee == "set"
    has_error = np.zeros(len(scores), dtype=bool)
    for i, (order, n_verified) in enumerate(zip(ranking.order, ranking.n_verified, strict=True)):
        for rank_index, feature in enumerate(order[:n_verified]):
            top_count = n_verified if is_set else rank_index + 1
            competitor_scores = np.delete(scores[i], order[:top_count])
            has_error[i] |= (scores[i, feature] <= competitor_scores + TIE_TOLERANCE).any()
    return has_error


def explain_without_budget_warning(explain, X):
    """Return `explain(X)`, ignoring the warning that max_evaluations was exhausted."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*within max_evaluations")
        return explain(X)


def simulate_scenario(scenario, model_class, n_runs, **options):
    """Return, for each run, whether it verified a false rank and how many ranks it verified."""
    model, row, background = scenario.build_game(model_class)
    ranker = SamplingRanker(FrozenEstimator(model), background=background, **options)
    rankings = [
        explain_without_budget_warning(
            ranker.set_params(random_state=seed).fit(background).explain, row
        )
        for seed in range(n_runs)
    ]
    return np.array(
        [
            (mark_rank_errors(ranking, scenario.values)[0], ranking.n_verified[0])
            for ranking in rankings
        ]
    ).T


def simulate_training_sets(slopes, n_runs, is_global=False, **options):
    """Rank on independent training sets. Least squares is unbiased: `slopes` is the true value."""
    results = []
    rng = np.random.default_rng(0)
    ensemble = UncertainEnsembleRegressor(LinearRegression(), n_estimators=10)
    for seed in range(n_runs):
        X = rng.normal(size=(200, len(slopes)))
        ranker = StableRanker(
            ensemble, background=np.zeros_like(X[:1]), random_state=seed, **options
        )
        ranker.fit(X, X @ slopes + rng.normal(size=200))
        if is_global:
            ranking = ranker.explain_global(rng.normal(size=(1000, len(slopes))))
        else:
            ranking = ranker.explain(np.ones((1, len(slopes))))
        results.append((mark_rank_errors(ranking, slopes)[0], ranking.n_verified[0]))
    return np.array(results).T


def simulate_populations(n_runs, **options):
    """Rank independent samples of rows by mean absolute value.

    Feature 0 has importance 0.8. Three uniform features and a sparse one are tied at 0.1.
    """
    model = FunctionRegressor(lambda X: X.sum(axis=1)).fit()
    ranker = StableRanker(FrozenEstimator(model), background=np.zeros((1, 5)), **options)
    ranker.fit(np.zeros((1, 5)))
    results = []
    rng = np.random.default_rng(0)
    for _ in range(n_runs):
        X = rng.uniform(-2, 2, (300, 5)) * [0.8, 0.1, 0, 0.1, 0.1]
        X[:, 2] = 5 * (rng.random(300) < 0.02)
        ranking = ranker.explain_global(X)
        results.append(
            (mark_rank_errors(ranking, [0.8, 0.1, 0.1, 0.1, 0.1])[0], ranking.n_verified[0])
        )
    return np.array(results).T
