"""Compares StableSelector's false discovery rate and power with hidimstat's and Boruta's."""

import argparse
import warnings
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from itertools import product
from typing import NamedTuple

import numpy as np
from boruta import BorutaPy
from hidimstat import CFICV
from joblib import Parallel, delayed
from sklearn.base import clone, is_classifier
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from xgboost import XGBClassifier, XGBRegressor

from benchmarks.common import Report, exit_on_missed_targets, make_one_hot_pipeline, time_call
from sklearn_uxai import StableSelector
from tests.populations import draw_rows_with_null_features

FDR = 0.1
TASKS = ("classification", "regression")
DESIGNS = ("independent", "correlated", "categorical", "all useless", "grouped")
BOOSTING_PARAMS = {"n_estimators": 50, "max_depth": 3, "learning_rate": 0.1}
FOREST_PARAMS = {"n_estimators": 20, "min_samples_leaf": 5, "max_features": 0.33}
MODELS = {
    "Linear": {"classification": LogisticRegression(), "regression": Ridge()},
    "Boosted": {
        "classification": XGBClassifier(**BOOSTING_PARAMS),
        "regression": XGBRegressor(**BOOSTING_PARAMS),
    },
    "Forest": {
        "classification": RandomForestClassifier(**FOREST_PARAMS),
        "regression": RandomForestRegressor(**FOREST_PARAMS),
    },
}
N_WIDE_COLUMNS = 500
N_WIDE_TRIALS = 8


class SelectionSummary(NamedTuple):
    """A method's means over trials, and the standard error of its false discovery rate."""

    fdr: float
    n_true_positives: float
    seconds: float
    fdr_standard_error: float

    def format_cell(self):
        return f"{self.fdr:.1%}, {self.n_true_positives:.1f} found"


def select_with_stable_selector(model, X, y, seed, **fit_params):
    if X.select_dtypes(exclude="number").size:
        model = make_one_hot_pipeline(model)
    return StableSelector(model, fdr=FDR, random_state=seed).fit(X, y, **fit_params).get_support()


def select_with_hidimstat(model, X, y, seed):
    """Select by conditional permutation importance."""
    loss_params = {"method": "predict_proba", "loss": log_loss} if is_classifier(model) else {}
    cv = KFold(5, shuffle=True, random_state=seed)
    selector = CFICV(model, cv, random_state=seed, **loss_params)
    with redirect_stderr(StringIO()):  # hides the progress bars
        selector.fit_importance(X.to_numpy(), y)
    return selector.fdr_selection(FDR)


def select_with_boruta(model, X, y, seed):
    """Run Boruta, which needs a forest. `model` only determines the task."""
    task = "classification" if is_classifier(model) else "regression"
    forest = clone(MODELS["Forest"][task]).set_params(max_depth=5)
    return BorutaPy(forest, 50, max_iter=50, random_state=seed).fit(X.to_numpy(), y).support_


def run_trial(select_features, model_name, task, design, seed, **shape_params):
    """Return the false discovery proportion, the number of true positives, and the time."""
    warnings.simplefilter("ignore")
    X, y, is_relevant, fit_params = draw_rows_with_null_features(
        np.random.default_rng(seed), design, task, **shape_params
    )
    model = clone(MODELS[model_name][task])
    is_selected, seconds = time_call(partial(select_features, model, X, y, seed, **fit_params))
    false_proportion = (is_selected & ~is_relevant).sum() / max(is_selected.sum(), 1)
    return false_proportion, (is_selected & is_relevant).sum(), seconds


def run_trials(select_features, model_name, task, design, seeds, **shape_params):
    trials = np.array(
        Parallel(2)(
            delayed(run_trial)(select_features, model_name, task, design, seed, **shape_params)
            for seed in seeds
        )
    )
    fdr, n_true_positives, seconds = trials.mean(axis=0)
    fdr_standard_error = trials[:, 0].std(ddof=1) / np.sqrt(len(trials))
    return SelectionSummary(fdr, n_true_positives, seconds, fdr_standard_error)


def report_error_rates(seeds):
    report = Report("Columns", "Task", *MODELS)

    def add_design(label, design, task, seeds, **shape_params):
        summaries = [
            run_trials(select_with_stable_selector, model_name, task, design, seeds, **shape_params)
            for model_name in MODELS
        ]
        cells = (summary.format_cell() for summary in summaries)
        is_target_met = all(x.fdr <= FDR + 2 * x.fdr_standard_error for x in summaries)
        report.add_row(label, task, *cells, is_target_met=is_target_met)

    for design, task in product(DESIGNS, TASKS):
        add_design(design, design, task, seeds)
    add_design(
        f"correlated, {N_WIDE_COLUMNS}",
        "correlated",
        "regression",
        seeds[:N_WIDE_TRIALS],
        n_columns=N_WIDE_COLUMNS,
    )
    return report


def report_peer_comparison(seeds):
    report = Report("Task", "Model", "Ours", "hidimstat", "Boruta")
    for task, model_name in product(TASKS, MODELS):
        methods = {"Ours": select_with_stable_selector, "hidimstat": select_with_hidimstat}
        if model_name == "Forest":
            methods["Boruta"] = select_with_boruta
        summaries = {
            name: run_trials(select_features, model_name, task, "correlated", seeds)
            for name, select_features in methods.items()
        }
        cells = [f"{x.format_cell()}, {x.seconds:.2g} s" for x in summaries.values()]
        if "Boruta" not in methods:
            cells.append("")
        is_target_met = (
            summaries["Ours"].n_true_positives >= summaries["hidimstat"].n_true_positives
        )
        report.add_row(task, model_name, *cells, is_target_met=is_target_met)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", type=int, default=30, help="training sets; the peer comparison uses half"
    )
    parser.add_argument("--seed", type=int, default=60_000, help="seed of the first training set")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.sets)
    exit_on_missed_targets(report_error_rates(seeds), report_peer_comparison(seeds[::2]))


if __name__ == "__main__":
    main()
