"""Measures intervals in cases that `benchmarks.coverage` lacks.

These are the width on rows that are ordered but independent, and the coverage for regressions.
"""

import warnings

import numpy as np
from joblib import Parallel, delayed
from sklearn.linear_model import LinearRegression, Ridge

from benchmarks import common
from benchmarks.common import Report
from benchmarks.coverage import MODELS
from sklearn_uxai import ExplanationUncertainty
from tests import populations

N_SEEDS = 8


def compute_mean_width(model_name, X, y, block_size, seed):
    explainer = ExplanationUncertainty(MODELS[model_name], block_size=block_size, random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        return np.diff(explainer.fit(X, y).explain(X[::50]).confidence_interval(), axis=0).mean()


def generate_independent_datasets(data_directory):
    """Yield the name, X and y of data sets whose rows are independent but might not appear so."""
    X, y, _ = populations.draw_independent_rows(np.random.default_rng(30_000), 3000)
    for name, sort_keys in {
        "a column": [X[:, 0]],
        "two columns": [X[:, 0], X[:, 3]],
        "the target": [y],
    }.items():
        order = np.lexsort(sort_keys)
        yield f"Sorted by {name}", X[order], y[order]
    X, y = common.load_dataset(data_directory, "compas")
    yield "COMPAS", common.encode_ordinal(X), y


def run_ridge_trial(n_rows, noise_std, seed):
    """Mark the features whose interval covers the true attribution.

    That is 1, because the coefficients and the row's entries are 1 and the population means are 0.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    explainer = ExplanationUncertainty(Ridge(), random_state=seed)
    explainer.fit(X, X.sum(axis=1) + noise_std * rng.normal(size=n_rows))
    low, high = explainer.explain(np.ones((1, 4))).confidence_interval()
    return (low <= 1) & (high >= 1)


def run_rare_feature_trial(seed):
    """Return whether a rare binary feature's interval covers its true attribution, 1 - 0.05."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.random(300) < 0.05, rng.normal(size=300)]
    explainer = ExplanationUncertainty(LinearRegression(), random_state=seed)
    explainer.fit(X, X.sum(axis=1) + np.exp(1.5 * rng.normal(size=300)))
    low, high = explainer.explain([[1, 1]]).confidence_interval()
    return low[0, 0] <= 0.95 <= high[0, 0]


def main(data_directory):
    report = Report("Case", "Measured")
    parallel = Parallel(2)
    for dataset_name, X, y in generate_independent_datasets(data_directory):
        for model_name in ("Logistic", "Boosted"):
            widths = {}
            for block_size in ("auto", 1):
                trials = parallel(
                    delayed(compute_mean_width)(model_name, X, y, block_size, seed)
                    for seed in range(N_SEEDS)
                )
                widths[block_size] = np.mean(trials)
            report.add_row(
                f"{dataset_name}, {model_name}",
                f"{widths['auto'] / widths[1] - 1:+.1%} width against `block_size=1`",
                is_target_met=widths["auto"] < 1.1 * widths[1],
            )
    for n_rows, noise_std, n_trials in ((1000, 1, 150), (1000, 0.1, 150), (30_000, 1, 200)):
        seeds = range(40_000, 40_000 + n_trials)
        coverage = np.mean(
            parallel(delayed(run_ridge_trial)(n_rows, noise_std, seed) for seed in seeds)
        )
        report.add_row(
            f"Ridge, {n_rows:,} rows, noise {noise_std}",
            f"{coverage:.1%} coverage",
            is_target_met=coverage >= 0.93,
        )
    coverage = np.mean(parallel(map(delayed(run_rare_feature_trial), range(50_000, 50_300))))
    report.add_row("A 5% flag in 300 rows, very skewed noise", f"{coverage:.1%} coverage")
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
