"""Measures q-values and rank intervals on wide data, and importance over all classes or outputs.

Every trial fits on a new training set. A feature is useless if it is independent of the target and
of every feature that affects the target.
"""

import argparse
import warnings

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.stats import binom, rankdata
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge

from benchmarks.common import Report, exit_on_missed_targets
from sklearn_uxai import ExplanationUncertainty

N_ROWS = 150
N_FEATURES = 2000
# Correlated features come in modules of this size, with a correlation of 0.6 within each.
MODULE_SIZE = 20
FDR = 0.1
BOOSTING_PARAMS = {"n_estimators": 30, "learning_rate": 0.2, "num_leaves": 4, "verbose": -1}
# Each model, and the fraction of the training sets that it gets, since trees are slow to fit.
WIDE_MODELS = {
    "Lasso": (Lasso(alpha=0.3), 1),
    "Ridge": (Ridge(alpha=100), 1),
    "Boosted": (LGBMRegressor(max_bin=15, min_child_samples=10, **BOOSTING_PARAMS), 1 / 4),
    "Forest": (RandomForestRegressor(30, max_features=0.1, min_samples_leaf=5), 1 / 4),
}
# Whether the features are correlated, and the slopes of the first features of the first modules.
WIDE_DESIGNS = {
    "Independent, no effect": (False, []),
    "Correlated, no effect": (True, []),
    "Independent, one effect": (False, [3]),
    "Independent, three effects": (False, [3, 1.5, 1.5]),
    "Correlated, three effects": (True, [3, 1.5, 1.5]),
}
# In the designs of several targets, the last three of six features are a weak one and two useless.
MARKER_FEATURE = 3
USELESS_FEATURES = [4, 5]


def run_wide_trial(model, is_correlated, slopes, seed):
    """Return an importance, over training, held-out or out-of-bag rows in turn."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2 * N_ROWS, N_FEATURES))
    if is_correlated:
        factors = rng.normal(size=(len(X), N_FEATURES // MODULE_SIZE))
        X = np.sqrt(0.6) * factors.repeat(MODULE_SIZE, axis=1) + np.sqrt(0.4) * X
    X, held_out_rows = np.split(X, 2)
    y = X[:, MODULE_SIZE * np.arange(len(slopes))] @ slopes + rng.normal(size=N_ROWS)
    explainer = ExplanationUncertainty(model, random_state=seed).fit(X, y)
    if seed % 3 == 2:
        return explainer.explain_out_of_bag(X).importance()
    return explainer.explain(held_out_rows if seed % 3 else X).importance()


def add_wide_row(report, design_name, model_name, seeds):
    is_correlated, slopes = WIDE_DESIGNS[design_name]
    model, set_fraction = WIDE_MODELS[model_name]
    seeds = seeds[: max(round(set_fraction * len(seeds)), 1)]
    importances = [run_wide_trial(model, is_correlated, slopes, seed) for seed in seeds]
    true_features = MODULE_SIZE * np.arange(len(slopes))
    is_useless = ~np.isin(np.arange(N_FEATURES), true_features)
    if is_correlated:
        is_useless[: MODULE_SIZE * len(slopes)] = False

    is_found = np.array([x.qvalues <= FDR for x in importances])
    false_fractions = is_found[:, is_useless].sum(axis=1) / is_found.sum(axis=1).clip(min=1)
    # The useless features are tied, so an interval must contain all of their ranks.
    best_ranks, worst_ranks = np.moveaxis([x.rank_interval for x in importances], 2, 0)
    is_covered = (best_ranks <= (~is_useless).sum() + 1) & (worst_ranks == N_FEATURES)
    rank_coverage = is_covered[:, is_useless].mean()
    # A rate that equals its level exceeds this in one of 20 runs, and less often with effects.
    max_rate = binom.ppf(0.95, len(seeds), FDR) / len(seeds)
    is_target_met = false_fractions.mean() <= max_rate and rank_coverage >= 0.95
    leader_cells = ["", ""]
    if slopes:
        leader_rank = np.median(worst_ranks[:, 0])
        found_count = is_found[:, true_features].sum(axis=1).mean()
        leader_cells = [f"{found_count:.1f} of {len(slopes)}", f"{leader_rank:.0f}"]
        is_target_met &= is_found[:, 0].mean() >= 0.8 and (len(slopes) > 1 or leader_rank <= 10)
    report.add_row(
        f"{design_name}: {model_name}",
        len(seeds),
        f"{false_fractions.mean():.1%}",
        *leader_cells,
        f"{rank_coverage:.1%}",
        is_target_met=is_target_met,
    )


def report_wide_data(seeds):
    report = Report(
        "Data", "Sets", "False discoveries", "Found", "Leader's worst rank", "Useless ranks cover"
    )
    for design_name in WIDE_DESIGNS:
        for model_name in WIDE_MODELS:
            add_wide_row(report, design_name, model_name, seeds)
    return report


def report_tied_ranks(seeds):
    """Check the rank intervals where they are tightest: for equally strong features."""
    report = Report("Tied features", "Sets", "Intervals contain all tied ranks")
    for tied_count in (2, 10):
        slopes = np.append(np.ones(tied_count), [0.3, 0, 0])
        is_covered = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            X = rng.normal(size=(2 * N_ROWS, len(slopes)))
            y = X[:N_ROWS] @ slopes + rng.normal(size=N_ROWS)
            explainer = ExplanationUncertainty(LinearRegression(), random_state=seed)
            importance = explainer.fit(X[:N_ROWS], y).explain(X[N_ROWS:]).importance()
            best_ranks, worst_ranks = importance.rank_interval[:tied_count].T
            is_covered.append((best_ranks == 1) & (worst_ranks >= tied_count))
        coverage = np.mean(is_covered)
        report.add_row(tied_count, len(seeds), f"{coverage:.1%}", is_target_met=coverage >= 0.92)
    return report


def draw_classes(rng, n_rows):
    """Return four classes. The last has about 4% of the rows, and depends on the marker alone."""
    X = rng.normal(size=(n_rows, 6))
    margins = np.column_stack([1.5 * X[:, :3] * [1, 0.7, 0.4], 2.5 * X[:, MARKER_FEATURE] - 4])
    return X, (margins + rng.gumbel(size=margins.shape)).argmax(axis=1)


def draw_labels(rng, n_rows):
    """Return four labels, each of which depends on one feature. The marker's is rare."""
    X = rng.normal(size=(n_rows, 6))
    margins = X[:, :4] * [2, 1.5, 1, 2.5] - [0, 0, 0, 5]
    return X, (margins + rng.logistic(size=margins.shape) > 0).astype(int)


def draw_outputs(rng, n_rows):
    """Return 20 outputs. Features affect all, half, a quarter and, for the marker, one of them."""
    X = rng.normal(size=(n_rows, 6))
    slopes = np.arange(20) < np.array([20, 10, 5, 1, 0, 0])[:, None]
    return X, X @ slopes + rng.normal(size=(n_rows, 20))


TARGET_CASES = {
    "Four classes: logistic": (draw_classes, LogisticRegression()),
    "Four classes: boosted": (draw_classes, LGBMClassifier(**BOOSTING_PARAMS)),
    "Four labels: forest": (draw_labels, RandomForestClassifier(15, min_samples_leaf=5)),
    "20 outputs: linear": (draw_outputs, LinearRegression()),
}


def add_target_row(report, case_name, seeds):
    draw_rows, model = TARGET_CASES[case_name]
    population = draw_rows(np.random.default_rng(0), 200)[0]
    importances = []
    full_fit_values = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        explainer = ExplanationUncertainty(model, background=population[:20], random_state=seed)
        result = explainer.fit(*draw_rows(rng, 600)).explain_targets(population)
        full_fit_values.append([x.reference_values for x in result.values()])
        rows = rng.integers(len(population), size=len(population))
        importances.append(type(result)({key: x[rows] for key, x in result.items()}).importance())
    true_importance = np.abs(np.mean(full_fit_values, axis=0)).mean(axis=(0, 1))
    low, high = np.swapaxes([x.confidence_interval() for x in importances], 0, 1)
    is_covered = (low <= true_importance) & (true_importance <= high)
    # The simulation's own noise makes a useless feature's target slightly positive.
    is_covered[:, USELESS_FEATURES] = low[:, USELESS_FEATURES] == 0
    coverage = is_covered.mean(axis=0)
    true_ranks = rankdata(-true_importance)
    best_ranks, worst_ranks = np.moveaxis([x.rank_interval for x in importances], 2, 0)
    rank_coverage = ((best_ranks <= true_ranks) & (true_ranks <= worst_ranks)).mean(axis=0).min()
    values = np.array([x.values for x in importances])
    marker_rate = (values[:, MARKER_FEATURE] > values[:, USELESS_FEATURES].max(axis=1)).mean()
    is_rejected = np.array([x.pvalues <= 0.05 for x in importances])
    rates = [
        coverage.mean(),
        coverage.min(),
        rank_coverage,
        marker_rate,
        is_rejected[:, MARKER_FEATURE].mean(),
        is_rejected[:, USELESS_FEATURES].mean(),
    ]
    is_target_met = min(coverage.mean(), rank_coverage, marker_rate) >= 0.92
    report.add_row(case_name, len(seeds), *map("{:.1%}".format, rates), is_target_met=is_target_met)


def report_targets(seeds):
    report = Report(
        "Targets",
        "Sets",
        "Intervals cover",
        "Worst feature",
        "Rank intervals, worst feature",
        "Marker above the useless",
        "Marker has p ≤ 0.05",
        "Useless has p ≤ 0.05",
    )
    for case_name in TARGET_CASES:
        add_target_row(report, case_name, seeds)
    return report


# Each table's function, and its default number of training sets.
TABLES = {
    "wide": (report_wide_data, 20),
    "ties": (report_tied_ranks, 100),
    "targets": (report_targets, 40),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--sets", type=int, help="training sets per row; by default, per table")
    parser.add_argument("--seed", type=int, default=70_000, help="seed of the first training set")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    reports = []
    for name in arguments.only:
        create_report, set_count = TABLES[name]
        seeds = range(arguments.seed, arguments.seed + (arguments.sets or set_count))
        reports.append(create_report(seeds))
    exit_on_missed_targets(*reports)


if __name__ == "__main__":
    main()
