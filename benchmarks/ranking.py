"""Measures the ranking methods' error rates and costs, for a neural network on five data sets.

Exact algorithms are disabled. Every run of every row counts, however few ranks it verifies.
"""

from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import binom, gmean
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import lars_path_gram

from benchmarks import common
from benchmarks.common import Report
from benchmarks.stableshap import run_stableshap
from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai.explainers import SamplingShapley
from tests.ranking.scenarios import SamplingRanker, explain_without_budget_warning, mark_rank_errors

DATASET_NAMES = ("adult", "bank", "brca", "cancer", "credit")
N_ROWS = 10
N_RUNS = 40
# Each method, and the alpha at which it runs.
METHODS = [
    ("sequential", 0.05),
    ("sequential", 0.2),
    ("rankshap", 0.2),
    ("slime", 0.2),
    ("stableshap", 0.2),
]
# LIME's defaults in sklearn_uxai/explainers/_lime_sampling.py, for 100 background rows.
MAX_DISCRETE_LEVELS = 4
KERNEL_WIDTH_FACTOR = 0.75
ROW_VALUE_PROBABILITY = 1 / 101  # of drawing a row's value if no background value is in its bin
N_REFINED_RANKS = 9  # more than the largest k
BACKGROUND_REPEATS_PER_CHUNK = 100


def predict_positive(model, rows):
    return model.predict_proba(rows)[:, 1]


def compute_bin_edges(column):
    levels = np.unique(column)
    if len(levels) <= MAX_DISCRETE_LEVELS:
        return (levels[1:] + levels[:-1]) / 2
    return np.quantile(column, [0.25, 0.5, 0.75])


def compute_lasso_entry_scores(model, rows, background, n_samples=2_000_000):
    """Score features by their order of entry into LIME's lasso, from a very large sample."""
    rng = np.random.default_rng(0)
    n_features = rows.shape[1]
    bin_edges = [compute_bin_edges(column) for column in background.T]

    def assign_bins(X):
        return np.column_stack(
            [np.searchsorted(edges, column) for edges, column in zip(bin_edges, X.T, strict=True)]
        ).astype(np.int8)

    background_indices = rng.integers(len(background), size=(n_samples, n_features))
    samples = np.take_along_axis(background, background_indices, axis=0)
    sample_bins = assign_bins(samples)
    sample_outputs = np.concatenate(
        [predict_positive(model, chunk) for chunk in np.array_split(samples, 100)]
    )
    scores = []
    for row, row_bins in zip(rows, assign_bins(rows), strict=True):
        is_same_bin = sample_bins == row_bins
        outputs = sample_outputs.copy()
        is_unmatched = ~is_same_bin.any(axis=0)
        if is_unmatched.any():
            is_drawn = rng.random(samples.shape, np.float32) < ROW_VALUE_PROBABILITY
            is_replaced = is_drawn & is_unmatched
            is_same_bin = is_same_bin | is_replaced
            is_changed = is_replaced.any(axis=1)
            changed_samples = np.where(is_replaced[is_changed], row, samples[is_changed])
            outputs[is_changed] = predict_positive(model, changed_samples)
        weights = np.exp(-(~is_same_bin).sum(axis=1) / (2 * KERNEL_WIDTH_FACTOR**2 * n_features))
        centered = is_same_bin - np.average(is_same_bin, axis=0, weights=weights)
        weighted = centered.T * weights
        _, _, coefficient_path = lars_path_gram(
            weighted @ outputs, weighted @ centered, n_samples=1, method="lasso", alpha_min=1e-2
        )
        is_active = coefficient_path != 0
        entry_steps = np.maximum(is_active.argmax(axis=1), 1)
        scores.append(np.where(is_active.any(axis=1), 1 / entry_steps, 0))
    return np.array(scores)


def refine_close_values(model, row, background, values, standard_errors, n_passes=30_000):
    """Re-estimate, in place and far more precisely, the top values that are too close to order.

    Each of `n_passes` draws a coalition and its complement for every background row.
    """
    order = np.argsort(-np.abs(values))[:N_REFINED_RANKS]
    difference_errors = np.hypot(standard_errors[order[:-1]], standard_errors[order[1:]])
    is_close = -np.diff(np.abs(values[order])) < 4 * difference_errors
    features = np.union1d(order[:-1][is_close], order[1:][is_close])
    if not standard_errors.any() or not len(features):
        return values

    rng = np.random.default_rng(0)
    background_rows = np.tile(background, (BACKGROUND_REPEATS_PER_CHUNK, 1))
    feature_indices = np.arange(len(row))

    def predict_masked_rows(is_present):
        return predict_positive(model, np.where(is_present, row, background_rows))

    contributions = []
    for _ in range(n_passes // BACKGROUND_REPEATS_PER_CHUNK):
        coalitions = rng.random(background_rows.shape) < rng.random((len(background_rows), 1))
        for is_present in (coalitions, ~coalitions):
            outputs = predict_masked_rows(is_present)
            toggled_outputs = np.array(
                [predict_masked_rows(is_present ^ (feature_indices == j)) for j in features]
            )
            signs = 1 - 2 * is_present.T[features]  # -1 where toggling removes the feature
            contributions.append(((toggled_outputs - outputs) * signs).mean(axis=1))
    values[features] = np.mean(contributions, axis=0)
    return values


def prepare_problem(data_directory, dataset_name):
    """Return a fitted network, the rows to rank, the background, and the reference values."""
    X, y = common.load_dataset(data_directory, dataset_name)
    X_train, X_test, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
    model = common.make_mlp_pipeline((50,), early_stopping=len(X) > 5000, max_iter=300)
    model.fit(X_train, y_train)
    precise_method = (
        "exact" if X.shape[1] <= 16 else SamplingShapley(tolerance=0, max_permutations=250_000)
    )
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), explainer=precise_method, background=100, random_state=12345
    )
    rows = X_test[:N_ROWS]
    background = explainer.fit(X_train).background_
    result = explainer.explain(rows)
    shapley_values = [
        refine_close_values(model, row, background, values, errors)
        for row, values, errors in zip(rows, result.values, result.standard_error, strict=True)
    ]
    return SimpleNamespace(
        model=model,
        rows=rows,
        background=background,
        shapley_values=np.array(shapley_values),
        lasso_scores=compute_lasso_entry_scores(model, rows, background),
    )


def run_trial(problem, method, alpha, k, seed):
    """Return, for each row: whether a verified rank is wrong, `n_verified` and `n_evaluations`."""
    true_values = problem.lasso_scores if method == "slime" else problem.shapley_values
    if method == "stableshap":
        rng = np.random.default_rng(seed)
        predict = partial(predict_positive, problem.model)
        row_results = [
            run_stableshap(predict, row, problem.background, k, alpha, rng) for row in problem.rows
        ]
        order, n_verified, n_evaluations = zip(*row_results, strict=True)
        ranking = SimpleNamespace(
            order=order,
            n_verified=n_verified,
            n_evaluations=n_evaluations,
            values=true_values,
            absolute=True,
            guarantee="order",
        )
    else:
        ranker = SamplingRanker(
            FrozenEstimator(problem.model),
            k=k,
            alpha=alpha,
            method=method,
            max_evaluations=250_000 if method == "slime" else 1_000_000,
            random_state=seed,
        )
        ranking = explain_without_budget_warning(
            ranker.fit(problem.background).explain, problem.rows
        )
    return mark_rank_errors(ranking, true_values), ranking.n_verified, ranking.n_evaluations


def report_error_rates(problems, methods):
    """Print the error rates. Return the report, and the results that `report_costs` takes."""
    report = Report(
        "Method",
        "α",
        "Data",
        "K",
        "Error rate",
        "Worst row",
        "All K verified",
        "Ranks verified",
        "Median evaluations",
    )
    results = {}
    for (method, alpha), dataset_name, k in product(methods, problems, (3, 7)):
        trials = Parallel(2)(
            delayed(run_trial)(problems[dataset_name], method, alpha, k, seed)
            for seed in range(N_RUNS)
        )
        # Each has shape (n_runs, n_rows).
        has_error, n_verified, n_evaluations = np.moveaxis(trials, 1, 0)
        results[method, alpha, dataset_name, k] = n_verified == k, n_evaluations
        rates = (
            has_error.mean(),
            has_error.mean(axis=0).max(),
            np.mean(n_verified == k),
            n_verified.mean() / k,
        )
        max_error_count = binom.ppf(0.999, N_RUNS, alpha)
        report.add_row(
            method,
            alpha,
            dataset_name,
            k,
            *(f"{x:.1%}" for x in rates),
            f"{np.median(n_evaluations):,.0f}",
            is_target_met=method != "sequential" or has_error.sum(axis=0).max() <= max_error_count,
        )
    return report, results


def stack_results(results, method, alpha):
    """Return whether all k ranks were verified, and the evaluation counts, as (case, run, row)."""
    method_results = [value for key, value in results.items() if key[:2] == (method, alpha)]
    return np.swapaxes(method_results, 0, 1)


def report_costs(results):
    """Print the sequential method's evaluation counts relative to StableSHAP's."""
    is_verified, costs = stack_results(results, "sequential", alpha=0.2)
    is_peer_verified, peer_costs = stack_results(results, "stableshap", alpha=0.2)
    report = Report("Against StableSHAP", "Measured", "Target")

    overall_ratio = gmean(np.median(peer_costs, axis=(1, 2)) / np.median(costs, axis=(1, 2)))
    report.add_row(
        "Fewer evaluations, overall",
        f"{overall_ratio:.1f}×",
        "2×",
        is_target_met=overall_ratio >= 2,
    )

    is_reliable = is_verified.mean(axis=1) >= 0.9
    reliable_ratio = gmean((np.median(peer_costs, axis=1) / np.median(costs, axis=1))[is_reliable])
    label = f"On the {is_reliable.sum()} of {is_reliable.size} rows verified nine times in ten"
    report.add_row(label, f"{reliable_ratio:.1f}×", "4×", is_target_met=reliable_ratio >= 4)

    report.add_row(
        "Rows verified",
        f"{is_verified.mean():.1%} against {is_peer_verified.mean():.1%}",
        "within 2 points",
        is_target_met=is_verified.mean() >= is_peer_verified.mean() - 0.02,
    )
    return report


def main(data_directory, method_names):
    problems = Parallel(2)(delayed(prepare_problem)(data_directory, x) for x in DATASET_NAMES)
    methods = [(method, alpha) for method, alpha in METHODS if method in method_names]
    error_report, results = report_error_rates(
        dict(zip(DATASET_NAMES, problems, strict=True)), methods
    )
    reports = [error_report]
    if "sequential" in method_names and "stableshap" in method_names:
        reports.append(report_costs(results))
    common.exit_on_missed_targets(*reports)


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, dict(METHODS))
    main(arguments.data, arguments.only)
