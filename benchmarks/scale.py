"""Measures latency, startup time, peak memory, scaling, and the response to Ctrl-C."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from tempfile import TemporaryDirectory

from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.svm import SVC, SVR

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier

# Each script runs in a new process, and prints one number.
IMPORT_SCRIPT = """
import time, sklearn.ensemble, sklearn.pipeline
start = time.perf_counter()
import sklearn_uxai
print(time.perf_counter() - start)
"""
FIRST_CALL_SCRIPT = """
import time
from sklearn.datasets import load_iris
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier
from sklearn_uxai import ExplanationUncertainty
X, y = load_iris(return_X_y=True)
model = FrozenEstimator({model}.fit(X, y == 1))
start = time.perf_counter()
ExplanationUncertainty(model, explainer="{explainer}").fit(X).explain(X)
print(time.perf_counter() - start)
"""
PEAK_MEMORY_SCRIPT = """
import resource, numpy as np
from xgboost import XGBRegressor
from sklearn_uxai import ExplanationUncertainty
X = np.random.default_rng(0).random((1_000_000, 12))
explainer = ExplanationUncertainty(XGBRegressor(n_estimators=20), n_jobs=2, progress=False)
explainer.fit(X[:2000], X[:2000].sum(axis=1))
values = explainer.transform(X)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - X.nbytes - values.nbytes) / 1e9)
"""


def run_script(script, **environment):
    """Run `script` in a new Python process, and return the number that it prints."""
    command = [sys.executable, "-W", "ignore", "-c", script]
    process = subprocess.run(command, capture_output=True, check=True, env=os.environ | environment)
    return float(process.stdout)


def fit_explainer(model, X, estimator_class=ExplanationUncertainty, **options):
    options = {"n_jobs": 2, "progress": False} | options
    return estimator_class(FrozenEstimator(model), **options).fit(X)


def time_interrupt(job):
    """Send SIGINT a second into `job`, and return the seconds from then until the CPU is idle."""
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    interrupt_time = time.perf_counter() + 1
    try:
        job()
    except KeyboardInterrupt:
        # The process is idle once it uses at most 20 ms of CPU time during a 50 ms sleep.
        while True:
            cpu_start_time = time.process_time()
            time.sleep(0.05)
            if time.process_time() - cpu_start_time <= 0.02:
                return time.perf_counter() - interrupt_time
    raise RuntimeError(f"job={job!r} finished without raising KeyboardInterrupt.")


def add_measurement(report, name, value, max_value, unit):
    report.add_row(
        name, f"{value:.3g}{unit}", f"{max_value}{unit}", is_target_met=value <= max_value
    )


def report_startup(report):
    import_seconds = min(run_script(IMPORT_SCRIPT) for _ in range(3))
    add_measurement(report, "Import, after scikit-learn", import_seconds, 0.5, " s")
    for model_source, explainer_name in [
        ("GradientBoostingClassifier()", "shapley"),
        ("GradientBoostingClassifier()", "tree"),
        ("MLPClassifier((9, 9))", "integrated_gradients"),
    ]:
        script = FIRST_CALL_SCRIPT.format(model=model_source, explainer=explainer_name)
        with TemporaryDirectory() as cache_directory:
            uncached_seconds = run_script(script, NUMBA_CACHE_DIR=cache_directory)
            cached_seconds = run_script(script, NUMBA_CACHE_DIR=cache_directory)
        name = f'First call of `"{explainer_name}"` ({cached_seconds:.1f} s once cached)'
        add_measurement(report, name, uncached_seconds, 10, " s")


def report_scaling(report, ensemble, X_train, y_train, X_test):
    """Add the time ratios for ten times the rows, the members and the background rows."""

    def time_transform(model, n_background_rows, n_rows):
        explainer = fit_explainer(model, X_train, background=n_background_rows)
        return time_call(partial(explainer.transform, X_test[:n_rows]), n_repeats=3).seconds

    small_ensemble = UncertainEnsembleClassifier(common.make_boosted_classifier(), n_estimators=3)
    small_ensemble.fit(X_train, y_train)
    baseline_seconds = time_transform(small_ensemble, n_background_rows=100, n_rows=600)
    for name, model, n_background_rows, n_rows in [
        ("rows", small_ensemble, 100, 6000),
        ("members", ensemble, 100, 600),
        ("background", small_ensemble, 1000, 600),
    ]:
        ratio = time_transform(model, n_background_rows, n_rows) / baseline_seconds
        add_measurement(report, f"Time for ten times the {name}", ratio, 11, "×")


def report_interrupts(report, ensemble, X_train, y_train):
    forest = RandomForestClassifier().fit(X_train, y_train)
    svr = SVR().fit(X_train[:8000], X_train[:8000, 0])
    jobs = [
        fit_explainer(ensemble, X_train).explain,
        fit_explainer(ensemble, X_train).evaluate,
        fit_explainer(ensemble, X_train, StableRanker, over="sampling").explain,
        fit_explainer(forest, X_train, StableRanker).explain,
        fit_explainer(svr, X_train[:100]).explain,
        fit_explainer(svr, X_train[:100], n_jobs=1).explain,
    ]
    for model, n_jobs in [
        (common.make_mlp_pipeline(), 1),
        (common.make_boosted_classifier(), 1),
        (SVC(), 2),
    ]:
        jobs.append(partial(UncertainEnsembleClassifier(model, n_jobs=n_jobs).fit, y=y_train))
    max_seconds = max(time_interrupt(partial(job, X_train)) for job in jobs)
    add_measurement(report, f"Ctrl-C to idle, worst of {len(jobs)} jobs", max_seconds, 2, " s")


def report_task_size(report, explainer, X_test):
    """Add the time of one parallel task, and the size of the executor that workers receive."""
    executor = explainer.__uxai_engine__().get_executor()
    rows = X_test[: executor.solver.batch_size]
    seconds = time_call(lambda: explainer.set_params(n_jobs=1).transform(rows), n_repeats=3).seconds
    report.add_row(f"One task of {len(rows)} rows, 30 boosted members", f"{seconds:.1f} s", "")
    megabytes = len(pickle.dumps(executor)) / 1e6
    report.add_row("What each worker receives once", f"{megabytes:.0f} MB", "")


def main(data_directory):
    report = Report("Measure", "Measured", "Target")
    X, y = common.load_dataset(data_directory, "adult")
    X_train, X_test, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
    ensemble, fit_seconds, bagging_seconds = common.time_fit_against_bagging(
        common.make_boosted_classifier(), 30, X_train, y_train
    )
    fit_ratio = fit_seconds / bagging_seconds
    add_measurement(report, "Ensemble `fit`, against `BaggingClassifier`", fit_ratio, 1.1, "×")
    explainer = fit_explainer(ensemble, X_train)
    row_seconds = time_call(lambda: explainer.explain(X_test[:1]), n_repeats=21).seconds
    add_measurement(report, "One row, 30 boosted members", 1000 * row_seconds, 50, " ms")
    report_startup(report)
    peak_gigabytes = run_script(PEAK_MEMORY_SCRIPT)
    add_measurement(
        report, "Peak memory beyond input and output, a million rows", peak_gigabytes, 1, " GB"
    )
    report_scaling(report, ensemble, X_train, y_train, X_test)
    report_interrupts(report, ensemble, X_train, y_train)
    report_task_size(report, explainer, X_test)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
