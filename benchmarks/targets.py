"""Times the jobs that have a speed target, each against its reference, on one thread.

Both sides start from a fitted model and the same 100 background rows, unless a job says otherwise.
"""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import shap
from catboost import CatBoostClassifier, CatBoostRegressor, Pool
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.datasets import make_regression
from sklearn.ensemble import (
    AdaBoostClassifier,
    ExtraTreesRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils import shuffle
from threadpoolctl import threadpool_limits
from xgboost import XGBRegressor

from benchmarks import common
from benchmarks.common import Report, compute_relative_error, time_call
from sklearn_uxai import ExplanationUncertainty

N_TRAINING_ROWS = 10_000
N_BACKGROUND_ROWS = 100
# Each side is repeated for about this long, in turns, and reports its median.
SECONDS_PER_SIDE = 1.5
MAX_REPEATS = 200
# Single rows are also timed in runs of one side's calls, which find their code in the CPU's cache.
CALLS_PER_RUN = 20


class Job(NamedTuple):
    """Our call, the calls of which the fastest is the reference, and the speedup to reach."""

    name: str
    run: Callable
    reference_name: str
    references: list[Callable]
    target_speedup: float
    compares_values: bool = True
    is_single_row: bool = False


def load_rows(data_directory, name="bank"):
    """Return training rows, their labels, and other rows, as an array of codes."""
    X, y = common.load_dataset(data_directory, name)
    X, y = shuffle(common.encode_ordinal(X), y, random_state=0)
    return X[:N_TRAINING_ROWS], y[:N_TRAINING_ROWS], X[N_TRAINING_ROWS:]


def make_tree_models():
    return {
        "LightGBM": LGBMClassifier(verbose=-1, n_jobs=1),
        "XGBoost": common.make_boosted_classifier().set_params(n_jobs=1),
        "forest": RandomForestClassifier(random_state=0),
    }


def fit_explainer(model, X, **options):
    """Return an explainer of the output that has no link, against the first rows of `X`."""
    background = X[:N_BACKGROUND_ROWS]
    output = "auto" if isinstance(model, RandomForestClassifier) else "raw"
    options = {"background": background, "output": output, "progress": False} | options
    return ExplanationUncertainty(FrozenEstimator(model), **options).fit(background)


def explain_with_setup(model, X, rows, **options):
    return fit_explainer(model, X, **options).explain(rows).values


def create_shap_explainer(model, X, enable_experimental):
    background = X[:N_BACKGROUND_ROWS]
    return shap.TreeExplainer(model, background, enable_experimental=enable_experimental)


def call_shap(explainer, rows):
    values = explainer.shap_values(rows, check_additivity=False)
    return values[..., 1] if values.ndim == 3 else values


def run_shap_with_setup(model, X, enable_experimental, rows):
    return call_shap(create_shap_explainer(model, X, enable_experimental), rows)


def bind_single_rows(function, rows):
    """Return a function that passes `function` another one of `rows` on each call."""
    single_rows = cycle(rows[:MAX_REPEATS, None])
    return lambda: function(next(single_rows))


def create_row_job(name, model, X, rows):
    explainer = fit_explainer(model, X)
    shap_explainers = [create_shap_explainer(model, X, flag) for flag in (True, False)]
    return Job(
        f"One row after `fit`, {name}",
        bind_single_rows(lambda row: explainer.explain(row).values, rows),
        "shap",
        [bind_single_rows(partial(call_shap, x), rows) for x in shap_explainers],
        2,
        is_single_row=True,
    )


def generate_row_jobs(data_directory):
    X, y, rows = load_rows(data_directory)
    for name, model in make_tree_models().items():
        yield create_row_job(name, model.fit(X, y), X, rows)


def generate_row_jobs_for_models(data_directory, models):
    for dataset_name, model in models:
        X, y, _ = load_rows(data_directory, dataset_name)
        X_train, rows, y_train, _ = common.split_train_test(X, y)
        name = f"{type(model).__name__}, {dataset_name}"
        yield create_row_job(name, model.fit(X_train, y_train), X_train, rows)


def generate_other_row_jobs(data_directory):
    models = [
        ("adult", HistGradientBoostingClassifier(random_state=0)),
        ("adult", RandomForestRegressor(50, min_samples_leaf=5, random_state=0)),
        ("compas", GradientBoostingRegressor(n_estimators=300, random_state=0)),
        ("compas", CatBoostRegressor(300, verbose=0, allow_writing_files=False, thread_count=1)),
        ("brca", LGBMRegressor(n_estimators=500, verbose=-1, n_jobs=1)),
        ("digits", ExtraTreesRegressor(random_state=0)),
    ]
    return generate_row_jobs_for_models(data_directory, models)


def generate_held_out_row_jobs(data_directory):
    """The package was not tuned on these pairs of a data set and a model."""
    models = [
        ("credit", XGBRegressor(n_estimators=400, max_depth=4, n_jobs=1)),
        ("adult", LGBMRegressor(n_estimators=200, num_leaves=127, verbose=-1, n_jobs=1)),
        ("cancer", CatBoostRegressor(depth=4, verbose=0, allow_writing_files=False)),
        ("brca", HistGradientBoostingRegressor(max_iter=300, random_state=0)),
        ("compas", RandomForestClassifier(200, max_depth=8, random_state=0)),
        ("bank", DecisionTreeRegressor(random_state=0)),
    ]
    return generate_row_jobs_for_models(data_directory, models)


def generate_batch_jobs(data_directory):
    X, y, rows = load_rows(data_directory)
    for name, model in make_tree_models().items():
        model.fit(X, y)
        targets = {1000: 8} if name == "forest" else {10_000: 5, 100: 3}
        for row_count, target_speedup in targets.items():
            flags = [True, False] if row_count <= 100 else [True]
            yield Job(
                f"{row_count:,} rows with set-up, {name}",
                partial(explain_with_setup, model, X, rows[:row_count]),
                "shap",
                [partial(run_shap_with_setup, model, X, x, rows[:row_count]) for x in flags],
                target_speedup,
            )


def generate_linear_jobs(data_directory):
    X, y = make_regression(100_000, 30, random_state=0)
    model = Ridge().fit(X, y)
    explainer = fit_explainer(model, X)
    shap_explainer = shap.LinearExplainer(model, X[:N_BACKGROUND_ROWS])
    yield Job(
        "Ridge, `transform` of 100,000 rows",
        partial(explainer.transform, X),
        "shap",
        [partial(shap_explainer.shap_values, X)],
        1,
    )


def generate_catboost_jobs(data_directory):
    X, y, rows = load_rows(data_directory, "adult")
    model = CatBoostClassifier(verbose=0, allow_writing_files=False).fit(X, y)
    rows = rows[:2000]
    background = Pool(X[:N_BACKGROUND_ROWS], y[:N_BACKGROUND_ROWS])
    explain_pool = partial(
        model.get_feature_importance, type="ShapValues", reference_data=background, thread_count=1
    )
    yield Job(
        "2,000 rows with set-up, CatBoost",
        partial(explain_with_setup, model, X, rows),
        "CatBoost",
        [lambda: explain_pool(Pool(rows, y[: len(rows)]))[:, :-1]],
        20,
    )


def generate_other_tree_jobs(data_directory):
    """Compare each model with a forest of about as many leaves. It may take three times as long."""
    X, y, rows = load_rows(data_directory, "adult")
    pairs = [
        (IsolationForest(random_state=0), RandomForestClassifier(max_leaf_nodes=64)),
        (AdaBoostClassifier(), RandomForestClassifier(50, max_depth=1)),
    ]
    for models in pairs:
        run, reference = (
            partial(explain_with_setup, x.fit(X, y), X, rows[:1000], output="auto") for x in models
        )
        name, reference_name = (type(x).__name__ for x in models)
        yield Job(f"1,000 rows, {name}", run, reference_name, [reference], 1 / 3, False)


def compute_job_error(job):
    """Return the relative difference in values from the first reference, and warm up all sides."""
    our_values, reference_values, *_ = [function() for function in (job.run, *job.references)]
    return compute_relative_error(our_values, reference_values) if job.compares_values else 0


def time_job(job, calls_per_turn=1):
    """Return our median time, and the fastest reference's."""
    functions = [job.run, *job.references]
    durations = [[] for _ in functions]
    for _ in range(MAX_REPEATS // calls_per_turn):
        for function, seconds in zip(functions, durations, strict=True):
            if sum(seconds) < SECONDS_PER_SIDE:
                seconds += [time_call(function).seconds for _ in range(calls_per_turn)]
    our_seconds, *reference_seconds = map(np.median, durations)
    return our_seconds, min(reference_seconds)


CASES = {
    "row": generate_row_jobs,
    "other_row": generate_other_row_jobs,
    "held_out_row": generate_held_out_row_jobs,
    "batch": generate_batch_jobs,
    "linear": generate_linear_jobs,
    "catboost": generate_catboost_jobs,
    "other_trees": generate_other_tree_jobs,
}


def main(data_directory, case_names):
    warnings.simplefilter("ignore")
    time_columns = "Ours (ms)", "Reference", "Its time (ms)"
    report = Report("Job", *time_columns, "Ratio", "Ratio in runs", "Target", "Error")
    for job in (job for name in case_names for job in CASES[name](data_directory)):
        with threadpool_limits(1):
            error = compute_job_error(job)
            our_seconds, reference_seconds = time_job(job)
            run_speedup = ""
            if job.is_single_row:
                our_run_seconds, reference_run_seconds = time_job(job, CALLS_PER_RUN)
                run_speedup = f"{reference_run_seconds / our_run_seconds:.2f}×"
        speedup = reference_seconds / our_seconds
        report.add_row(
            job.name,
            f"{1000 * our_seconds:.4g}",
            job.reference_name,
            f"{1000 * reference_seconds:.4g}",
            f"{speedup:.2f}×",
            run_speedup,
            f"{job.target_speedup:.2g}×",
            f"{error:.1g}" if job.compares_values else "",
            is_target_met=speedup >= job.target_speedup and error < 1e-4,
        )
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, CASES)
    main(arguments.data, arguments.only)
