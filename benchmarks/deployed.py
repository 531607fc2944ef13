"""Checks a deployed model's refit intervals and `replication` against new training sets."""

import warnings

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from benchmarks.common import Report, exit_on_missed_targets, parse_seeds
from benchmarks.coverage import MODELS, ROW_GENERATORS
from sklearn_uxai import ExplanationUncertainty, StableRanker
from tests import populations

EXPLAINED_ROWS = populations.draw_independent_rows(np.random.default_rng(0), 100)[0]
N_BINS = 5  # of equal width, for the calibration of `replication`


def run_trial(model_name, generator_name, seed):
    """Fit one model on one training set, and return its attributions and its ranking."""
    warnings.simplefilter("ignore")
    X, y, _ = ROW_GENERATORS[generator_name](np.random.default_rng(seed))
    model = FrozenEstimator(clone(MODELS[model_name]).set_params(random_state=seed).fit(X, y))
    return tuple(
        estimator_class(model, n_retrains=30, random_state=seed).fit(X, y).explain(EXPLAINED_ROWS)
        for estimator_class in (ExplanationUncertainty, StableRanker)
    )


def summarize_trials(trials):
    """Return the refit intervals' coverage by feature, and the calibration error of each bin.

    The calibration error is the reported `replication` minus the rate observed in the other trials.
    """
    results, rankings = zip(*trials, strict=True)
    is_other_trial = ~np.eye(len(trials), dtype=bool)
    values = np.array([result.values for result in results])
    low, high = np.swapaxes([result.confidence_interval() for result in results], 0, 1)[:, :, None]
    feature_coverage = ((low <= values) & (values <= high))[is_other_trial].mean(axis=(0, 1))

    orders = np.array([ranking.order for ranking in rankings])
    has_same_prefix = np.logical_and.accumulate(orders[:, None] == orders, axis=3)
    observed_rates = (has_same_prefix.sum(axis=1) - 1) / (len(trials) - 1)
    reported_rates = np.array([ranking.replication for ranking in rankings])
    bin_indices = np.minimum(reported_rates * N_BINS, N_BINS - 1).astype(int)
    differences = reported_rates - observed_rates
    return feature_coverage, np.array([differences[bin_indices == i].mean() for i in range(N_BINS)])


def main():
    seeds = parse_seeds(__doc__, default_seed=20_000)
    bin_labels = [f"{100 * i // N_BINS} to {100 * (i + 1) // N_BINS}%" for i in range(N_BINS)]
    report = Report("Rows", "Model", "Coverage", "Worst feature", *bin_labels)
    for generator_name in ("independent", "8% positive"):
        for model_name in MODELS:
            coverage, calibration_errors = summarize_trials(
                Parallel(2)(delayed(run_trial)(model_name, generator_name, seed) for seed in seeds)
            )
            cells = (
                f"{coverage.mean():.1%}",
                f"{coverage.min():.1%}",
                *(f"{100 * x:+.0f}" for x in calibration_errors),
            )
            is_target_met = (
                0.92 <= coverage.mean() <= 0.97 and np.abs(calibration_errors).max() <= 0.05
            )
            report.add_row(generator_name, model_name, *cells, is_target_met=is_target_met)
    exit_on_missed_targets(report)


if __name__ == "__main__":
    main()
