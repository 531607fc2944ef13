"""Measures the false alarms and the power of `Attributions.compare`.

Each population supplies disjoint training sets. Every ordered pair of fits of one procedure is a
comparison without a change. Changed procedures are compared with each of those fits.
"""

import warnings
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import common
from benchmarks.common import Report
from sklearn_uxai import ExplanationUncertainty

ALPHA = 0.05
N_TRAINING_ROWS = 2000
N_EXPLAINED_ROWS = 150
N_BACKGROUND_ROWS = 50
N_UNCHANGED_FITS = 10
N_CHANGED_FITS = 2
# The column that each population loses: an important one, but not the most important.
LOST_COLUMNS = {"synthetic": "x1", "bank": "Housing", "adult": "age"}
# Each model, the hyperparameters that change it, and the output that is explained.
MODELS = {
    "linear": (
        lambda C=1.0: make_pipeline(StandardScaler(), LogisticRegression(C=C)),
        {"C": 0.002},
        "raw",
    ),
    "boosted": (
        lambda max_depth=-1: LGBMClassifier(
            n_estimators=50, num_leaves=15, max_depth=max_depth, verbose=-1, n_jobs=1
        ),
        {"max_depth": 1},
        "raw",
    ),
    "forest": (
        lambda max_depth=None: RandomForestClassifier(
            25, min_samples_leaf=10, max_depth=max_depth, max_features=0.3
        ),
        {"max_depth": 3},
        "auto",
    ),
}


class Fit(NamedTuple):
    """One model's attributions, with and without its retrained models."""

    retrained: object
    alone: object


def load_population(data_directory, name, rng):
    """Return a population's rows in random order, with strings as codes."""
    if name == "synthetic":
        X = rng.normal(size=(40_000, 10))
        X[:, 3] = 0.8 * X[:, 0] + 0.6 * X[:, 3]
        X[:, 4] = X[:, 4] > 1.9
        margins = X[:, :5] @ [1.5, 0.8, 0.4, 0.3, 1.5] + X[:, 0] * X[:, 2] - np.abs(X[:, 5])
        return pd.DataFrame(X).add_prefix("x"), (rng.random(len(X)) < expit(margins)).astype(int)
    X, y = common.load_dataset(data_directory, name)
    order = rng.permutation(len(X))
    return pd.DataFrame(np.nan_to_num(common.encode_ordinal(X))[order], columns=X.columns), y[order]


def explain_fit(X, y, start, model, output, rng, n_retrains=30):
    """Train on rows from `start`, and explain the population's last rows."""
    training = slice(start, start + N_TRAINING_ROWS)
    rows = X[-N_EXPLAINED_ROWS:]
    options = {
        "background": X[-N_EXPLAINED_ROWS - N_BACKGROUND_ROWS : -N_EXPLAINED_ROWS],
        "output": output,
        "progress": False,
        "random_state": int(rng.integers(2**31 - 1)),
    }
    if "random_state" in model.get_params():
        model.set_params(random_state=options["random_state"])
    frozen_model = FrozenEstimator(model.fit(X[training], y[training]))
    explainers = (
        ExplanationUncertainty(frozen_model, n_retrains=count, **options)
        for count in (n_retrains, 0)
    )
    return Fit(*(x.fit(X[training], y[training]).explain(rows) for x in explainers))


def generate_fits(data_directory, population_name, model_name, seed):
    """Return the fits of each scenario. "unchanged" holds those of the original procedure."""
    rng = np.random.default_rng(seed)
    X, y = load_population(data_directory, population_name, rng)
    make_model, changed_params, output = MODELS[model_name]
    starts = N_TRAINING_ROWS * np.arange(N_UNCHANGED_FITS + N_CHANGED_FITS)
    unchanged_starts, changed_starts = np.split(starts, [N_UNCHANGED_FITS])
    scenarios = {
        "unchanged": (X, {}, unchanged_starts),
        "overlapping": (X, {}, unchanged_starts + N_TRAINING_ROWS // 2),
        "lost column": (X.drop(columns=LOST_COLUMNS[population_name]), {}, changed_starts),
        "leaked column": (X.assign(leak=y + 0.7 * rng.normal(size=len(y))), {}, changed_starts),
        "hyperparameter": (X, changed_params, changed_starts),
    }
    return {
        name: [
            explain_fit(
                table, y, x, make_model(**params), output, rng, 30 * (name != "overlapping")
            )
            for x in scenario_starts
        ]
        for name, (table, params, scenario_starts) in scenarios.items()
    }


def summarize_comparisons(pairs, expected_feature=None):
    """Return the fractions of significant rows, of changed lists, and of each verdict."""
    comparisons = [new.compare(old, alpha=ALPHA) for new, old in pairs]
    first_features = [x.summarize_features().index[0] for x in comparisons]
    return (
        np.mean([x.significant.mean() for x in comparisons]),
        np.mean([x.top_features_changed.mean() for x in comparisons]),
        np.mean([x.changed.any() for x in comparisons]),
        np.mean([name == expected_feature for name in first_features]),
    )


def report_false_alarms(report, label, fits):
    unchanged = fits["unchanged"]
    designs = {
        "disjoint, both retrained": [
            (x.retrained, y.retrained) for x, y in permutations(unchanged, 2)
        ],
        "disjoint, one retrained": [(x.alone, y.retrained) for x, y in permutations(unchanged, 2)],
        "half shared, one retrained": [
            (x.alone, y.retrained) for x, y in zip(fits["overlapping"], unchanged, strict=True)
        ],
    }
    for name, pairs in designs.items():
        row_rate, list_rate, feature_rate, _ = summarize_comparisons(pairs)
        cells = (f"{rate:.1%}" for rate in (row_rate, list_rate, feature_rate))
        report.add_row(f"{label}, {name}", *cells, "", is_target_met=row_rate <= ALPHA)


def report_power(report, label, fits, lost_column):
    expected_features = {
        "lost column": lost_column,
        "leaked column": "leak",
        "hyperparameter": None,
    }
    for name, feature in expected_features.items():
        pairs = [(x.retrained, y.retrained) for x, y in product(fits[name], fits["unchanged"])]
        *rates, first_rate = summarize_comparisons(pairs, feature)
        cells = (f"{rate:.1%}" for rate in rates)
        report.add_row(f"{label}, {name}", *cells, f"{first_rate:.0%}" if feature else "")


def main(data_directory, seed):
    warnings.simplefilter("ignore")
    report = Report(
        "Case", "Significant rows", "Top four differ", "Any feature changed", "Right feature first"
    )
    for i, (population_name, model_name) in enumerate(product(LOST_COLUMNS, MODELS)):
        fits = generate_fits(data_directory, population_name, model_name, seed + i)
        label = f"{population_name}, {model_name}"
        report_false_alarms(report, label, fits)
        report_power(report, label, fits, LOST_COLUMNS[population_name])
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, default_seed=2000)
    main(arguments.data, arguments.seed)
