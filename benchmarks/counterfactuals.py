"""Compares counterfactuals with those of NICE and DiCE, on 30 boosted members.

All methods get the same ordinal-encoded rows, goal and safety margin. *Valid* means that an
ensemble with another seed also meets the goal. Distances are Gower's, summed over the columns; the
distance to the data is that to the nearest training row. Times exclude `fit` and the peers' setup.
"""

import warnings
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from io import StringIO
from typing import NamedTuple

import dice_ml
import numpy as np
import pandas as pd
from nice import NICE
from raiutils.exceptions import UserConfigValidationException
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.frozen import FrozenEstimator
from xgboost import XGBRegressor

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import (
    ExplanationUncertainty,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)

N_ROWS = 100
N_DICE_ROWS = 10
N_VALIDATION_ENSEMBLES = 2
SEED = 100
# The safety margins of sklearn_uxai/_tasks/counterfactuals/goals.py, for 30 members: a fraction of
# the variance threshold, and a number of standard deviations across members.
THRESHOLD_FRACTION = 0.3
N_STANDARD_DEVIATIONS = 4.7


class Constraint:
    """An ensemble's counterfactual goal, which the peers call as a binary classifier.

    Class 1 means that a row meets the goal with its safety margin.
    """

    def __init__(self, ensemble, goal):
        self.boosters = [member.get_booster() for member in ensemble.estimators_]
        self.variance_threshold = ensemble.uncertainty_fence_
        self.goal = goal

    def compute_slack(self, rows, *, has_safety_margin=False):
        """Return a number for each row that is non-negative if the row meets the goal."""
        rows = np.asarray(rows, float)
        outputs = np.array([booster.inplace_predict(rows) for booster in self.boosters], float)
        if self.goal == "certain":
            max_ratio = THRESHOLD_FRACTION if has_safety_margin else 1
            return max_ratio - outputs.var(axis=0, ddof=1) / self.variance_threshold
        if self.goal == 1:
            member_slack = np.log((outputs + 0.01) / (1.01 - outputs))  # smoothed log-odds
        else:
            lower_bound, _ = self.goal
            member_slack = outputs - lower_bound
        if has_safety_margin:
            safety_margin = N_STANDARD_DEVIATIONS * member_slack.std(axis=0, ddof=1)
            return member_slack.mean(axis=0) - safety_margin
        return member_slack.min(axis=0)

    def predict_proba(self, rows):
        slack = self.compute_slack(rows, has_safety_margin=True)
        probabilities = 0.5 + 0.5 * slack / (1 + np.abs(slack))
        return np.column_stack([1 - probabilities, probabilities])


class Metrics(NamedTuple):
    """A method's results. Those after `found_fraction` are over the rows that meet the goal."""

    found_fraction: float
    valid_fraction: float
    n_changed_features: float
    distance_moved: float
    distance_to_data: float


def make_our_search(explainer, goal):
    return lambda rows: explainer.counterfactuals(rows, goal=goal).rows


def make_nice_search(constraint, X, categorical_indices):
    explainer = NICE(constraint.predict_proba, X.copy(), categorical_indices, justified_cf=False)
    return lambda rows: np.vstack([explainer.explain(row[None].copy(), [1]) for row in rows])


def make_dice_search(constraint, X, categorical_indices):
    frame = pd.DataFrame(X).add_prefix("c")
    numeric_columns = [name for j, name in enumerate(frame) if j not in categorical_indices]
    dtypes = {frame.columns[j]: str for j in categorical_indices}
    table = frame.astype(dtypes).assign(met=np.arange(len(X)) % 2)
    data = dice_ml.Data(dataframe=table, continuous_features=numeric_columns, outcome_name="met")
    explainer = dice_ml.Dice(data, dice_ml.Model(constraint, backend="sklearn"), "random")

    def find_counterfactual(row):
        """Return DiCE's counterfactual, or `row` itself if it finds none."""
        query = pd.DataFrame([row], columns=frame.columns).astype(dtypes)
        with suppress(UserConfigValidationException), redirect_stderr(StringIO()):
            with redirect_stdout(StringIO()):
                result = explainer.generate_counterfactuals(
                    query, 1, desired_class=1, random_seed=0
                )
            return result.cf_examples_list[0].final_cfs_df.iloc[0, :-1].to_numpy(float)
        return row

    return lambda rows: np.array(list(map(find_counterfactual, rows)))


def load_dataset(data_directory, name):
    """Return the ordinal-encoded rows, the targets, and the indices of the categorical columns."""
    if name == "friedman":
        return *make_friedman1(6000, noise=1, random_state=0), []
    X, y = common.load_dataset(data_directory, name)
    categorical_indices = list(X.columns.get_indexer(X.select_dtypes(exclude="number").columns))
    return common.encode_ordinal(X), y, categorical_indices


def compute_metrics(rows, counterfactuals, constraints, X, categorical_indices):
    """Evaluate counterfactuals that were searched for under the first of `constraints`."""
    search_constraint, *validation_constraints = constraints
    scales = np.ptp(X, axis=0)
    scales[categorical_indices] = 1

    def compute_distances(left_rows, right_rows):
        return (np.abs(left_rows - right_rows) / scales).clip(max=1).sum(axis=-1)

    is_found = search_constraint.compute_slack(counterfactuals) >= 0
    rows = rows[is_found]
    counterfactuals = counterfactuals[is_found]
    is_valid = [x.compute_slack(counterfactuals) >= 0 for x in validation_constraints]
    return Metrics(
        found_fraction=is_found.mean(),
        valid_fraction=np.mean(is_valid),
        n_changed_features=(rows != counterfactuals).sum(axis=1).mean(),
        distance_moved=compute_distances(rows, counterfactuals).mean(),
        distance_to_data=np.mean([compute_distances(row, X).min() for row in counterfactuals]),
    )


def compare_methods(explainer, goal, ensembles, X_train, X_test, categorical_indices):
    """Yield each method's table cells, and whether it meets its target. Only ours has one."""
    constraints = [Constraint(ensemble, goal) for ensemble in ensembles]
    rows = X_test[constraints[0].compute_slack(X_test) < 0][:N_ROWS]
    searches = {
        "Ours": make_our_search(explainer, goal),
        "NICE": make_nice_search(constraints[0], X_train, categorical_indices),
        "DiCE": make_dice_search(constraints[0], X_train, categorical_indices),
    }
    metrics = {}
    seconds_per_row = {}
    for method, search in searches.items():
        method_rows = rows[:N_DICE_ROWS] if method == "DiCE" else rows
        search(method_rows[:1])  # warm-up
        counterfactuals, seconds = time_call(partial(search, method_rows))
        metrics[method] = compute_metrics(
            method_rows, counterfactuals, constraints, X_train, categorical_indices
        )
        seconds_per_row[method] = seconds / len(method_rows)

    is_target_met = (
        metrics["Ours"].valid_fraction >= 0.95
        and metrics["Ours"].n_changed_features < metrics["NICE"].n_changed_features
        and metrics["Ours"].distance_to_data <= 1.25 * metrics["NICE"].distance_to_data
        and 2 * seconds_per_row["Ours"] <= seconds_per_row["NICE"]
    )
    for method, method_metrics in metrics.items():
        cells = (
            method,
            f"{method_metrics.found_fraction:.0%}",
            f"{method_metrics.valid_fraction:.0%}",
            f"{method_metrics.n_changed_features:.2f}",
            f"{method_metrics.distance_moved:.2f}",
            f"{method_metrics.distance_to_data:.2f}",
            f"{1000 * seconds_per_row[method]:.1f}",
        )
        yield cells, is_target_met or method != "Ours"


def main(data_directory, dataset_names):
    metric_names = "Found", "Valid", "Features changed", "Distance moved", "Distance to the data"
    report = Report("Data", "Goal", "Method", *metric_names, "ms a row")
    for dataset_name in dataset_names:
        X, y, categorical_indices = load_dataset(data_directory, dataset_name)
        X_train, X_test, y_train, _ = common.split_train_test(X, y)
        if dataset_name == "friedman":
            model = XGBRegressor(n_estimators=100, max_depth=6, learning_rate=0.1)
            ensemble = UncertainEnsembleRegressor(model, n_jobs=2)
            goals = {"certain": "certain", "above the median": (np.median(y_train), None)}
        else:
            ensemble = UncertainEnsembleClassifier(common.make_boosted_classifier(), n_jobs=2)
            goals = {"certain": "certain", "class 1": 1}
        ensembles = [
            clone(ensemble).set_params(random_state=seed).fit(X_train, y_train)
            for seed in range(SEED, SEED + 1 + N_VALIDATION_ENSEMBLES)
        ]
        explainer = ExplanationUncertainty(
            FrozenEstimator(ensembles[0]), n_jobs=2, progress=False, random_state=SEED
        ).fit(X_train)
        for goal_name, goal in goals.items():
            for cells, is_target_met in compare_methods(
                explainer, goal, ensembles, X_train, X_test, categorical_indices
            ):
                report.add_row(dataset_name, goal_name, *cells, is_target_met=is_target_met)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    arguments = common.parse_arguments(__doc__, ["adult", "bank", "friedman"])
    main(arguments.data, arguments.only)
