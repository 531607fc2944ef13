"""Measures whether default intervals and ranks hold for a fit on all of the user's rows.

Training sets are drawn independently from a population, and each serves as its own background. The
target is the mean attribution of single models that are fitted on all rows of other training sets.
"""

import argparse
import warnings
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from joblib import Memory, Parallel, delayed
from lightgbm import LGBMClassifier
from scipy.stats import rankdata
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.svm import SVC
from xgboost import XGBClassifier

from benchmarks.common import Report, exit_on_missed_targets
from benchmarks.real_populations import draw_rows, encode_columns
from sklearn_uxai import ExplanationUncertainty, StableRanker
from sklearn_uxai._fitting.model_resolution import create_ensemble

POPULATIONS = ["synthetic", "adult", "bank", "compas"]
ROW_COUNTS = [300, 1000, 5000]
N_EXPLAINED_ROWS = 16
N_RANKED_ROWS = 8
ALPHA = 0.05
TARGET_SEED_OFFSET = 500_000


def create_models(X):
    """Return, by name, each unfitted model and the encoding of the columns that it takes."""
    is_categorical = make_column_selector(dtype_include="category")
    target_encoder = make_column_transformer(
        (TargetEncoder(), is_categorical), remainder="passthrough"
    )
    catboost = CatBoostClassifier(
        30, depth=4, cat_features=is_categorical(X), thread_count=1, verbose=0
    )
    early_stopping = HistGradientBoostingClassifier(
        max_leaf_nodes=8, learning_rate=0.3, early_stopping=True, n_iter_no_change=5
    )
    return {
        "Logistic, C=1": (LogisticRegression(), "one-hot"),
        "Logistic, C=0.01": (LogisticRegression(C=0.01), "one-hot"),
        "Ridge, alpha=1000": (Ridge(alpha=1000), "one-hot"),
        "LightGBM": (LGBMClassifier(n_estimators=30, num_leaves=12, n_jobs=1, verbose=-1), "frame"),
        "XGBoost": (XGBClassifier(n_estimators=30, max_depth=3, n_jobs=1), "ordinal"),
        "CatBoost": (catboost, "frame"),
        "Early stopping": (early_stopping, "ordinal"),
        "Forest": (RandomForestClassifier(15, min_samples_leaf=10), "ordinal"),
        "Neighbors": (KNeighborsClassifier(20, algorithm="brute"), "ordinal"),
        "SVM": (SVC(), "ordinal"),
        "MLP": (MLPClassifier(16, learning_rate_init=0.01, max_iter=15), "one-hot"),
        "Target encoder": (make_pipeline(target_encoder, LogisticRegression()), "frame"),
    }


def run_trial(data_directory, population, n_rows, model_name, members, seed):
    """Return the attributions of one training set, and its ranking or None.

    `members` is "default", "ranked" to add the ranking, "plain" for `rescale_members=False`, or
    "none" for a single model.
    """
    warnings.simplefilter("ignore")
    X, y = draw_rows(data_directory, population, n_rows, seed)
    rows, _ = draw_rows(data_directory, population, N_EXPLAINED_ROWS, seed=0)
    model, encoding = create_models(X)[model_name]
    X, feature_groups = encode_columns(X, encoding)
    rows, _ = encode_columns(rows, encoding)
    if members in ("plain", "none"):
        model = [model] if members == "none" else create_ensemble(model, rescale_members=False)
    options = {
        "output": "raw" if model_name == "SVM" else "auto",
        "feature_groups": feature_groups,
        "random_state": seed,
    }
    explainer = ExplanationUncertainty(model, **options).fit(X, y)
    attributions = explainer.explain(rows)
    if members != "ranked":
        return attributions, None
    ranker = StableRanker(FrozenEstimator(explainer.estimator_), alpha=ALPHA, **options)
    return attributions, ranker.fit(X).explain(rows[:N_RANKED_ROWS])


def mark_covered(results, targets):
    """Return whether each (training set, row, feature) interval holds its target."""
    low, high = np.swapaxes([result.confidence_interval() for result in results], 0, 1)
    return (low <= targets) & (targets <= high)


def compute_mean_width(results):
    return np.mean([np.diff(result.confidence_interval(), axis=0) for result in results])


def summarize_cell(trials, plain_results, single_values):
    """Return one cell's metrics. Its coverage is by feature."""
    results, rankings = zip(*trials, strict=True)
    # A training set's own reference model is left out of its target.
    reference_values = np.array([result.reference_values for result in results])
    totals = reference_values.sum(axis=0) + np.sum(single_values, axis=0)
    targets = (totals - reference_values) / (len(results) + len(single_values) - 1)
    rankings = [ranking for ranking in rankings if ranking is not None]
    ranked_targets = targets[: len(rankings), :N_RANKED_ROWS]
    ranks = np.array([ranking.ranks for ranking in rankings])
    is_rank_wrong = (ranks > 0) & (ranks != rankdata(-np.abs(ranked_targets), axis=2))
    signs = np.array([ranking.sign_verified * np.sign(ranking.values) for ranking in rankings])
    metrics = {
        "coverage": mark_covered(results, targets).mean(axis=(0, 1)),
        "rank_errors": is_rank_wrong.any(axis=2).mean(),
        "sign_errors": (signs * ranked_targets < 0).any(axis=2).mean(),
        "verified": np.mean([ranking.verified for ranking in rankings]),
        "plain_coverage": np.nan,
        "width": np.nan,
    }
    if plain_results:
        # Without the reference model, plain members' intervals are about half-size fits.
        plain_results = [
            replace(x, retraining=replace(x.retraining, has_reference=False)) for x in plain_results
        ]
        count = len(plain_results)
        metrics["plain_coverage"] = mark_covered(plain_results, targets[:count]).mean()
        metrics["width"] = compute_mean_width(results[:count]) / compute_mean_width(plain_results)
    return metrics


def measure_cell(arguments, *cell):
    run_cached_trial = Memory(arguments.cache, verbose=0).cache(run_trial)

    def run_trials(members, count, offset=0):
        seeds = range(arguments.seed + offset, arguments.seed + offset + count)
        return Parallel(arguments.jobs)(
            delayed(run_cached_trial)(arguments.data, *cell, members, seed) for seed in seeds
        )

    ranked_count = arguments.ranked_sets
    single_trials = run_trials("none", arguments.targets, TARGET_SEED_OFFSET)
    return summarize_cell(
        run_trials("ranked", ranked_count)
        + run_trials("default", arguments.sets - ranked_count, ranked_count),
        [result for result, _ in run_trials("plain", arguments.plain_sets)],
        [result.values for result, _ in single_trials],
    )


def parse_arguments():
    model_names = list(create_models(pd.DataFrame({"x": [0]})))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory of the CSV files")
    parser.add_argument("--sets", type=int, default=20, help="training sets per cell")
    parser.add_argument("--ranked-sets", type=int, default=4, help="those that are also ranked")
    parser.add_argument(
        "--plain-sets", type=int, default=4, help="those also run without rescaling"
    )
    parser.add_argument("--targets", type=int, default=30, help="further fits for the target")
    parser.add_argument("--seed", type=int, default=20_000, help="seed of the first training set")
    parser.add_argument("--models", nargs="+", choices=model_names, default=model_names)
    parser.add_argument("--populations", nargs="+", choices=POPULATIONS, default=POPULATIONS)
    parser.add_argument("--rows", nargs="+", type=int, default=ROW_COUNTS)
    parser.add_argument("--cache", type=Path, help="directory from which to resume a run")
    parser.add_argument("--jobs", type=int, default=2)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    report = Report(
        "Model",
        "Population",
        *(f"{n_rows:,} rows" for n_rows in arguments.rows),
        "Worst feature",
        "Rank errors",
        "Sign errors",
        "Ranks verified",
        "Plain halves",
        "Width",
    )
    for model_name, population in product(arguments.models, arguments.populations):
        cells = pd.DataFrame(
            measure_cell(arguments, population, n_rows, model_name) for n_rows in arguments.rows
        )
        coverage = np.stack(cells.pop("coverage"))  # (row count, feature)
        worst_coverage = coverage.mean(axis=0).min()
        means = cells.mean()
        report.add_row(
            model_name,
            population,
            *(f"{x:.1%}" for x in [*coverage.mean(axis=1), worst_coverage, *means.drop("width")]),
            f"{means.width:.2f}",
            is_target_met=coverage.mean() >= 0.92
            and worst_coverage >= 0.88
            and max(means.rank_errors, means.sign_errors) <= ALPHA,
        )
    exit_on_missed_targets(report)


if __name__ == "__main__":
    main()
