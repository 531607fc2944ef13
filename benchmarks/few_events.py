"""Measures coverage and false discoveries where events are few, or rows are dependent.

Training sets are drawn independently. An interval's target is the mean attribution of single models
that are fitted on all rows of many other training sets. Heavy tails make a mean of few too noisy.
"""

import argparse
import warnings
from functools import partial

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import norm
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
)
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

from benchmarks.common import Report, exit_on_missed_targets
from sklearn_uxai import ExplanationUncertainty, StableSelector
from sklearn_uxai._statistics.resampling import MIN_RESAMPLED_UNITS
from tests import low_evidence_populations as low_evidence

FDR = 0.1
MIN_COVERAGE = 0.9
N_EXPLAINED_ROWS = 40
TARGETS_PER_SET = 6
TARGET_SEED = 500_000
BOOSTING_PARAMS = {"n_estimators": 20, "max_depth": 3, "n_jobs": 1}
DROP_ID = make_column_transformer(("passthrough", slice(0, 6)))
# Each design has a function that draws a training set, and a linear model.
DESIGNS = {
    "Rare flags": (low_evidence.draw_rare_flags, LogisticRegression()),
    "Rare outcome": (low_evidence.draw_rare_outcome, LogisticRegression()),
    "Counts": (low_evidence.draw_counts, PoissonRegressor(alpha=1e-3)),
    "Skewed noise": (low_evidence.draw_skewed_noise, LinearRegression()),
    "Heavy tails": (low_evidence.draw_heavy_tails, LinearRegression()),
    "150 x 2,000": (low_evidence.draw_wide_rows, Lasso(alpha=0.3)),
    "8 clusters": (partial(low_evidence.draw_adjacent_clusters, n_clusters=8), Ridge()),
    "20 clusters": (partial(low_evidence.draw_adjacent_clusters, n_clusters=20), Ridge()),
    "8 unmarked clusters": (
        partial(low_evidence.draw_adjacent_clusters, n_clusters=8, has_cluster_column=False),
        Ridge(),
    ),
    "20 unmarked clusters": (
        partial(low_evidence.draw_adjacent_clusters, n_clusters=20, has_cluster_column=False),
        Ridge(),
    ),
    "Duplicates with ids": (
        low_evidence.draw_duplicates_with_ids,
        make_pipeline(DROP_ID, LogisticRegression()),
    ),
    "SMOTE": (low_evidence.draw_smote_rows, LogisticRegression()),
    "SMOTE, shuffled": (
        partial(low_evidence.draw_smote_rows, is_shuffled=True),
        LogisticRegression(),
    ),
    "SMOTE, integers": (
        partial(low_evidence.draw_smote_rows, is_integer=True),
        LogisticRegression(),
    ),
}


def create_model(design_name, model_name):
    linear_model = DESIGNS[design_name][1]
    if model_name == "Linear":
        return linear_model
    model = (XGBClassifier if is_classifier(linear_model) else XGBRegressor)(**BOOSTING_PARAMS)
    return make_pipeline(DROP_ID, model) if hasattr(linear_model, "steps") else model


def select_explained_rows(design_name):
    """Return random rows, and for each of the first columns the row with its largest value."""
    rng = np.random.default_rng(0)
    X = DESIGNS[design_name][0](rng)[0]
    return X[np.append(rng.permutation(len(X))[:N_EXPLAINED_ROWS], X.argmax(axis=0)[:10])]


def run_trial(design_name, model_name, seed):
    """Return two pairs of bounds and the selection's error and power, or None if refused."""
    warnings.simplefilter("ignore")
    X, y, is_relevant = DESIGNS[design_name][0](np.random.default_rng(seed))
    model = create_model(design_name, model_name)
    explainer = ExplanationUncertainty(model, random_state=seed).fit(X, y)
    result = explainer.explain(select_explained_rows(design_name))
    if round(result.retraining.n_units) < MIN_RESAMPLED_UNITS:
        return None
    importance = result[:N_EXPLAINED_ROWS].importance()
    is_selected = StableSelector(model, fdr=FDR, random_state=seed).fit(X, y).get_support()
    return (
        *result.confidence_interval(),
        *importance.confidence_interval(),
        (is_selected & ~is_relevant).sum() / max(is_selected.sum(), 1),
        is_selected[is_relevant].mean(),
    )


def explain_single_model(design_name, model_name, seed):
    warnings.simplefilter("ignore")
    X, y, _ = DESIGNS[design_name][0](np.random.default_rng(seed))
    explainer = ExplanationUncertainty([create_model(design_name, model_name)], random_state=seed)
    return explainer.fit(X, y).transform(select_explained_rows(design_name))


def report_design(report, design_name, model_name, seeds, n_jobs):
    trials = Parallel(n_jobs)(delayed(run_trial)(design_name, model_name, x) for x in seeds)
    low, high, importance_low, importance_high, false_proportions, power = map(
        np.array, zip(*filter(None, trials), strict=True)
    )
    target_seeds = range(TARGET_SEED, TARGET_SEED + TARGETS_PER_SET * len(seeds))
    values = np.array(
        Parallel(n_jobs)(
            delayed(explain_single_model)(design_name, model_name, seed) for seed in target_seeds
        )
    )
    is_covered = (low <= values.mean(axis=0)) & (values.mean(axis=0) <= high)
    extreme_rows = is_covered[:, N_EXPLAINED_ROWS:]
    # The product of two independent means estimates the target's square without their noise.
    halves = (
        values[::2, :N_EXPLAINED_ROWS].mean(axis=0),
        values[1::2, :N_EXPLAINED_ROWS].mean(axis=0),
    )
    mean = (halves[0] + halves[1]) / 2
    signal_fraction = (halves[0] * halves[1]).sum(axis=0) / (np.square(mean).sum(axis=0) + 1e-300)
    importance = np.abs(mean).mean(axis=0) * np.sqrt(signal_fraction.clip(min=0))
    coverages = [
        is_covered.mean(),
        np.diagonal(extreme_rows, axis1=1, axis2=2).mean(),
        ((importance_low <= importance) & (importance <= importance_high)).mean(),
    ]
    fdr_standard_error = false_proportions.std(ddof=1) / np.sqrt(len(seeds))
    report.add_row(
        design_name,
        model_name,
        *(f"{x:.1%}" for x in coverages),
        f"{is_covered.mean(axis=(0, 1))[:10].min():.0%}",
        f"{false_proportions.mean():.1%}",
        f"{power.mean():.0%}",
        trials.count(None),
        is_target_met=min(coverages[0], coverages[2]) >= MIN_COVERAGE
        and false_proportions.mean() <= FDR + 2 * fdr_standard_error,
    )


def is_lognormal_importance_covered(sigma, seed):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(0, sigma, (1000, 2))
    explainer = ExplanationUncertainty(LinearRegression(), random_state=seed)
    explainer.fit(X, X[:, 0] + rng.normal(size=len(X)))
    low, high = explainer.explain(X[:300]).importance().confidence_interval()
    expected = 2 * np.exp(sigma**2 / 2) * (2 * norm.cdf(sigma / 2) - 1)  # E|x - E x|
    return low[0] <= expected <= high[0]


def report_lognormal_importance(seeds, n_jobs):
    report = Report("Log-normal sigma", "Importance coverage")
    for sigma in (0.5, 1, 2):
        trials = (delayed(is_lognormal_importance_covered)(sigma, seed) for seed in seeds)
        coverage = np.mean(Parallel(n_jobs)(trials))
        report.add_row(sigma, f"{coverage:.1%}", is_target_met=coverage >= MIN_COVERAGE)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100, help="training sets; boosting gets half")
    parser.add_argument("--seed", type=int, default=30_000, help="seed of the first training set")
    parser.add_argument("--designs", nargs="*", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    all_seeds = range(arguments.seed, arguments.seed + arguments.sets)
    report = Report(
        "Design",
        "Model",
        "Coverage",
        "Extreme value",
        "Importance",
        "Worst feature",
        "FDR",
        "Power",
        "Refused sets",
    )
    for design_name in arguments.designs:
        # A trial on wide data takes ten times as long, and has far more intervals.
        seeds = all_seeds[::4] if design_name == "150 x 2,000" else all_seeds
        report_design(report, design_name, "Linear", seeds, arguments.jobs)
        report_design(report, design_name, "Boosted", seeds[::2], arguments.jobs)
    lognormal_seeds = range(arguments.seed, arguments.seed + 3 * arguments.sets)
    exit_on_missed_targets(report, report_lognormal_importance(lognormal_seeds, arguments.jobs))


if __name__ == "__main__":
    main()
