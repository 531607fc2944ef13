"""Times reason codes for one record, in this process and in a new one that loads a pickle."""

import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from lightgbm import LGBMClassifier
from sklearn.frozen import FrozenEstimator

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import ExplanationUncertainty, StableRanker

N_TRAINING_ROWS = 10_000
N_TIMED_RECORDS = 300
N_BATCH_ROWS = 4000
N_WARM_UP_ROWS = 8
N_PROBABILITY_ROWS = 128
N_REQUESTS = 10_000
N_THREADS = 4
MAX_PREDICTION_RATIO = 5
RANKER_PARAMS = {"k": 4, "direction": "positive"}


def fit_ranker(data_directory, is_one_hot, output="raw"):
    """Return a ranker of LightGBM with 30 retrained models, its training rows, and other rows."""
    X, y = common.load_dataset(data_directory, "bank")
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    X_train, X_test, y_train, _ = common.split_train_test(X, y)
    X_train = X_train[:N_TRAINING_ROWS]
    y_train = y_train[:N_TRAINING_ROWS]
    model = LGBMClassifier(verbose=-1, n_jobs=1)
    if is_one_hot:
        model = common.make_one_hot_pipeline(model)
    frozen_model = FrozenEstimator(model.fit(X_train, y_train))
    ranker = StableRanker(
        frozen_model, n_retrains=30, output=output, random_state=0, **RANKER_PARAMS
    )
    return ranker.fit(X_train, y_train), X_train, X_test


def time_each_call(function, arguments):
    """Return the milliseconds of `function` for each of `arguments`."""
    return np.array([1000 * time_call(partial(function, x)).seconds for x in arguments])


def report_latency(data_directory):
    report = Report(
        "Model", "Estimator", "`predict_proba`", "p50", "p99", "p50 ratio", "Row in a batch"
    )
    for is_one_hot in (False, True):
        ranker, X_train, X_test = fit_ranker(data_directory, is_one_hot)
        explainer = ExplanationUncertainty(
            ranker.estimator, retrained=ranker.retrained_, output="raw", random_state=0
        )
        records = X_test[:N_TIMED_RECORDS].to_dict("records")
        rows = [X_test[i : i + 1] for i in range(N_TIMED_RECORDS)]
        for estimator in (ranker, explainer.fit(X_train)):
            estimator.explain(X_test[:N_WARM_UP_ROWS])
            estimator.explain_record(records[0])
            prediction_time = np.median(time_each_call(ranker.estimator.predict_proba, rows))
            median, tail = np.percentile(
                time_each_call(estimator.explain_record, records), [50, 99]
            )
            (batch_time,) = time_each_call(estimator.explain, [X_test[:N_BATCH_ROWS]])
            report.add_row(
                "One-hot Pipeline" if is_one_hot else "LightGBM",
                f"`{type(estimator).__name__}`",
                *(f"{x:.1f} ms" for x in (prediction_time, median, tail)),
                f"{median / prediction_time:.1f}×",
                f"{batch_time / N_BATCH_ROWS:.2f} ms",
                is_target_met=tail <= MAX_PREDICTION_RATIO * prediction_time,
            )
    return report


def report_probability(data_directory):
    """Allow a record twice a row's cost in a batch, beyond the limit for raw output."""
    report = Report("Estimator", "`predict_proba`", "p50", "p99", "Row in a batch", "Mean", "Limit")
    ranker, X_train, X_test = fit_ranker(data_directory, is_one_hot=False, output="auto")
    explainer = ExplanationUncertainty(ranker.estimator, retrained=ranker.retrained_)
    X_test = X_test[:N_PROBABILITY_ROWS]
    for estimator in (ranker.set_params(progress=False), explainer.fit(X_train)):
        estimator.explain(X_test[:2])
        rows = [X_test[i : i + 1] for i in range(len(X_test))]
        prediction_time = np.median(time_each_call(ranker.estimator.predict_proba, rows))
        times = time_each_call(estimator.explain_record, X_test.to_dict("records"))
        row_time = time_each_call(estimator.explain, [X_test])[0] / len(X_test)
        # The cost differs between rows, so means over the same rows are compared.
        limit = 2 * row_time + MAX_PREDICTION_RATIO * prediction_time
        measures = prediction_time, *np.percentile(times, [50, 99]), row_time, times.mean(), limit
        report.add_row(
            f"`{type(estimator).__name__}`",
            *(f"{x:.1f} ms" for x in measures),
            is_target_met=times.mean() <= limit,
        )
    return report


def serve_requests(path, records, start_time):
    """Load a ranker, and answer requests from several threads. Return the server's measures."""
    ranker = pickle.loads(path.read_bytes())
    ranker.explain_record(records[0])
    startup_seconds = time.time() - start_time
    latencies = []
    memory_sizes = []
    with ThreadPoolExecutor(N_THREADS) as executor:
        for _ in range(2):
            requests = islice(cycle(records), N_REQUESTS // 2)
            calls = (partial(ranker.explain_record, record) for record in requests)
            latencies += [result.seconds for result in executor.map(time_call, calls)]
            memory_sizes.append(psutil.Process().memory_info().rss / 1e6)
    return startup_seconds, 1000 * np.percentile(latencies, [50, 99]), memory_sizes


def report_server(data_directory):
    ranker, _, X_test = fit_ranker(data_directory, is_one_hot=False)
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, context) as executor:
        path = Path(directory) / "ranker.pickle"
        file_size = path.write_bytes(pickle.dumps(ranker))
        server = executor.submit(serve_requests, path, X_test.to_dict("records"), time.time())
        startup_seconds, (median, tail), (halfway_memory, final_memory) = server.result()
    report = Report("Measure", "Result")
    report.add_row("File size", f"{file_size / 1e6:.0f} MB")
    report.add_row("From start to the first answer", f"{startup_seconds:.1f} s")
    report.add_row(f"p50 and p99, {N_THREADS} threads", f"{median:.0f} and {tail:.0f} ms")
    report.add_row(
        "Memory halfway, and at the end",
        f"{halfway_memory:.0f} and {final_memory:.0f} MB",
        is_target_met=final_memory < 1.02 * halfway_memory,
    )
    return report


if __name__ == "__main__":
    report_functions = {
        "latency": report_latency,
        "probability": report_probability,
        "server": report_server,
    }
    arguments = common.parse_arguments(__doc__, report_functions)
    common.exit_on_missed_targets(
        *(report_functions[name](arguments.data) for name in arguments.only)
    )
