"""Measures the coverage of intervals from `retrain=`, for models that cannot be cloned.

Training sets are drawn independently from a known population, and each serves as its background.
A refit interval should cover the value of another set's model, and a data interval the mean of the
other sets' values.
"""

import numpy as np
from sklearn.frozen import FrozenEstimator

from benchmarks.common import Report, exit_on_missed_targets, parse_seeds
from sklearn_uxai import ExplanationUncertainty
from tests.populations import mark_covering_intervals
from tests.retrain_functions import RETRAIN_CASES, draw_rows

EXPLAINED_ROWS = draw_rows(np.random.default_rng(0), 50)[0]
N_TRAINING_ROWS = 1000
N_RETRAINS = 30
MIN_COVERAGE = 0.92
MIN_FEATURE_COVERAGE = 0.88


def run_trial(retrain, seed):
    """Train one model on one training set, and return its attributions."""
    X, y = draw_rows(np.random.default_rng(seed), N_TRAINING_ROWS)
    model = FrozenEstimator(retrain(X, y, np.ones(N_TRAINING_ROWS), seed))
    explainer = ExplanationUncertainty(
        model, n_retrains=N_RETRAINS, retrain=retrain, random_state=seed
    )
    return explainer.fit(X, y).explain(EXPLAINED_ROWS)


def compute_feature_coverage(results):
    """Return each feature's coverage by the default refit intervals, and by the data intervals."""
    values = np.array([result.values for result in results])
    is_other_trial = ~np.eye(len(results), dtype=bool)
    low, high = np.swapaxes([result.confidence_interval() for result in results], 0, 1)[:, :, None]
    covers_refit = ((low <= values) & (values <= high))[is_other_trial]
    low, high = np.swapaxes([result.confidence_interval(over="data") for result in results], 0, 1)
    covers_mean = mark_covering_intervals(values, low, high)
    return covers_refit.mean(axis=(0, 1)), covers_mean.mean(axis=(0, 1))


def main():
    seeds = parse_seeds(__doc__, default_seed=30_000)
    report = Report("Model", '`over="refit"`', "Worst feature", '`over="data"`', "Worst feature")
    for case_name, retrain in RETRAIN_CASES.items():
        coverages = compute_feature_coverage([run_trial(retrain, seed) for seed in seeds])
        cells = (f"{x:.1%}" for coverage in coverages for x in (coverage.mean(), coverage.min()))
        is_target_met = all(
            coverage.mean() >= MIN_COVERAGE and coverage.min() >= MIN_FEATURE_COVERAGE
            for coverage in coverages
        )
        report.add_row(case_name, *cells, is_target_met=is_target_met)
    exit_on_missed_targets(report)


if __name__ == "__main__":
    main()
