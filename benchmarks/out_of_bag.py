"""Measures the label leakage and the coverage of out-of-bag attributions.

The target is the mean attribution of fits on fresh training sets of the same size, which none of
the explained rows is in. All runs draw their rows from one fixed pool, for which that is computed.
"""

import warnings
from itertools import product

import numpy as np
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks import common
from benchmarks.common import Report
from sklearn_uxai import ExplanationUncertainty

MIN_COVERAGE = 0.92
N_ROWS = 400
N_POOL_ROWS = 4000
N_TARGET_FITS = 80
GROUP_SIZE = 4
# The first three features matter, and the last three are noise.
N_FEATURES = 6
MODELS = {
    "linear": (LogisticRegression(), "raw"),
    "boosted": (LGBMClassifier(n_estimators=40, num_leaves=8, verbose=-1, n_jobs=1), "raw"),
    "forest": (RandomForestClassifier(20), "auto"),
}


def draw_rows(rng, row_count, group_size):
    """Return rows and labels. A group's rows share most of their features, and a random effect."""
    groups = np.arange(row_count) // group_size
    X = 0.9 * rng.normal(size=(row_count, N_FEATURES))[groups]
    X += np.sqrt(1 - 0.9**2) * rng.normal(size=X.shape)
    margins = 1.2 * X[:, 0] + 0.6 * X[:, 1] + X[:, 0] * X[:, 2] + rng.normal(size=row_count)[groups]
    return X, (rng.random(row_count) < expit(margins)).astype(int)


def compute_target_values(model, options, pool, group_size, rng):
    fits = (clone(model).fit(*draw_rows(rng, N_ROWS, group_size)) for _ in range(N_TARGET_FITS))
    explainers = (ExplanationUncertainty(FrozenEstimator(fit), **options) for fit in fits)
    return np.mean([x.fit(pool[:2]).transform(pool) for x in explainers], axis=0)


def measure_dependence_coverage(result, target_values, pool):
    """Return the fraction of bins whose interval covers the pool's mean in their range."""
    outcomes = []
    for j in range(N_FEATURES):
        table = result.dependence(j)
        sorted_values = np.sort(result.feature_values[:, j])
        edges = sorted_values[np.cumsum(table.n_rows)[:-1]]
        bins = np.searchsorted(edges, pool[:, j], side="right")
        means = np.bincount(bins, target_values[:, j]) / np.bincount(bins)
        outcomes.extend((table.low <= means) & (means <= table.high))
    return np.mean(outcomes)


def simulate_case(model_name, group_size, seeds):
    model, output = MODELS[model_name]
    rng = np.random.default_rng([seeds[0], group_size])
    pool, labels = draw_rows(rng, N_POOL_ROWS, group_size)
    options = {"background": pool[::80], "output": output, "progress": False}
    target_values = compute_target_values(model, options, pool, group_size, rng)
    target_importances = np.abs(target_values).mean(axis=0)
    outcomes = []
    for seed in seeds:
        groups = rng.choice(N_POOL_ROWS // group_size, N_ROWS // group_size, replace=False)
        rows = rng.permutation(np.flatnonzero(np.isin(np.arange(len(pool)) // group_size, groups)))
        X, y = pool[rows], labels[rows]
        group_params = {"groups": rows // group_size} if group_size > 1 else {}
        explainer = ExplanationUncertainty(model, random_state=seed, **options)
        result = explainer.fit(X, y, **group_params).explain_out_of_bag(X)
        low, high = result.confidence_interval()
        importance_low, importance_high = result.importance(**group_params).confidence_interval()
        outcomes.append(
            [
                roc_auc_score(y, explainer.transform(X)[:, 3:].sum(axis=1)),
                roc_auc_score(y, result.values[:, 3:].sum(axis=1)),
                np.mean((low <= target_values[rows]) & (target_values[rows] <= high)),
                np.mean(
                    (importance_low <= target_importances) & (target_importances <= importance_high)
                ),
                measure_dependence_coverage(result, target_values, pool),
            ]
        )
    return np.mean(outcomes, axis=0)


def main(seeds):
    warnings.simplefilter("ignore")
    report = Report("Case", "Noise AUC, in bag", "Out of bag", "Rows", "Importance", "Dependence")
    for model_name, group_size in product(MODELS, (1, GROUP_SIZE)):
        in_bag_auc, auc, *coverages = simulate_case(model_name, group_size, seeds)
        report.add_row(
            f"{model_name}, {'groups' if group_size > 1 else 'rows'}",
            f"{in_bag_auc:.2f}",
            f"{auc:.2f}",
            *(f"{coverage:.0%}" for coverage in coverages),
            is_target_met=min(coverages) >= MIN_COVERAGE,
        )
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    main(common.parse_seeds(__doc__, default_seed=1000))
