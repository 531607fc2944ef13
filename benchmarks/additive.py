"""Times additive models against a linear model or a forest of equal size, on one thread.

A job is `fit` with 100 background rows, and `explain` of 1,000 rows of Adult's raw frame.
"""

import warnings
from functools import partial

import numpy as np
from interpret.glassbox import ExplainableBoostingClassifier
from optbinning import BinningProcess, Scorecard
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils import shuffle
from threadpoolctl import threadpool_limits

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._models.registry import get_adapter

N_TRAINING_ROWS = 5000
N_BACKGROUND_ROWS = 100
N_EXPLAINED_ROWS = 1000
N_FOREST_TREES = 100
N_REPEATS = 3
MAX_TIME_RATIO = 3
# The default EBM trains for minutes. Fewer and larger steps give tables of the same shapes.
EBM_PARAMS = {"max_rounds": 100, "learning_rate": 0.05, "outer_bags": 2, "n_jobs": 1}


def count_leaves(model, X):
    """Return the number of leaves in the trees that are extracted from a fitted model."""
    tree_model = get_adapter(model).extract_representation(model, X, raw=False)
    return int(np.count_nonzero(tree_model.trees.right < 0))


def fit_models(X, y):
    binning = BinningProcess(list(X))
    models = {
        "logistic regression": common.make_one_hot_pipeline(LogisticRegression()),
        "EBM of main effects": ExplainableBoostingClassifier(interactions=0, **EBM_PARAMS),
        "EBM with pairs": ExplainableBoostingClassifier(**EBM_PARAMS),
        "Scorecard": Scorecard(binning, LogisticRegression()),
        "BinningProcess in a Pipeline": make_pipeline(binning, LogisticRegression()),
    }
    for model in models.values():
        model.fit(X, y)
    leaf_count = count_leaves(models["EBM with pairs"], X)
    forest = RandomForestClassifier(
        N_FOREST_TREES, max_leaf_nodes=leaf_count // N_FOREST_TREES, random_state=0
    )
    models["forest"] = common.make_one_hot_pipeline(forest).fit(X, y)
    print(
        f"Leaves: {leaf_count:,} in the EBM with pairs, {count_leaves(forest, X):,} in the forest"
    )
    return models


def explain_with_setup(model, background, rows, output):
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), background=background, output=output, progress=False
    )
    return explainer.fit(background).explain(rows)


def main(data_directory):
    warnings.simplefilter("ignore")
    X, y = shuffle(*common.load_dataset(data_directory, "adult"), random_state=0)
    models = fit_models(X[:N_TRAINING_ROWS], y[:N_TRAINING_ROWS])
    background = X[:N_BACKGROUND_ROWS]
    rows = X[-N_EXPLAINED_ROWS:]

    def time_model(name, output):
        # A forest's probability is already a sum of leaves.
        output = "auto" if name == "forest" else output
        explain = partial(explain_with_setup, models[name], background, rows, output)
        explain()  # compiles the kernels
        return time_call(explain, N_REPEATS)

    report = Report("Model", "Output", "Method", "Time (ms)", "Reference", "Its time (ms)", "Ratio")
    for output in ("raw", "auto"):
        runs = {name: time_model(name, output) for name in models}
        references = {name: runs.pop(name) for name in ("logistic regression", "forest")}
        for name, (result, seconds) in runs.items():
            reference_name = "forest" if name == "EBM with pairs" else "logistic regression"
            reference_seconds = references[reference_name].seconds
            report.add_row(
                name,
                result.output,
                result.method,
                f"{1000 * seconds:.0f}",
                reference_name,
                f"{1000 * reference_seconds:.0f}",
                f"{seconds / reference_seconds:.2f}×",
                is_target_met=seconds <= MAX_TIME_RATIO * reference_seconds,
            )
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(common.parse_arguments(__doc__).data)
