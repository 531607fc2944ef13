"""Resource limits, threads, forked processes and Dask clusters."""

import logging
import multiprocessing
import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from joblib import parallel_config
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_info, threadpool_limits

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.marks import slow_param

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and fork")


@requires_linux
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "ExplanationUncertainty(Ridge()).fit(X, X[:, 0])"
            ".explain(np.broadcast_to(X[0], (10**7, 16)))",
            "needs 48.6 GB, which cannot be allocated. Pass fewer rows",
        ),
        (
            "ExplanationUncertainty(KNeighborsRegressor(), explainer='exact').fit(X, X[:, 0])"
            ".explain(np.broadcast_to(X[0], (999, 16)))",
            "cost about 4e+11 predictions",
        ),
        (
            "X = sparse.random(10**4, 10**5, 1e-4, 'csr', random_state=np.random.default_rng(0)); "
            "ExplanationUncertainty(Ridge(), background='all').fit(X, np.arange(10**4))",
            "Use a smaller background",
        ),
    ],
    ids=["result memory", "prediction count", "background memory"],
)
def test_job_exceeding_resource_limits_raises_descriptive_error(statement, message):
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        import numpy as np
        from scipy import sparse
        from sklearn.linear_model import Ridge
        from sklearn.neighbors import KNeighborsRegressor
        from sklearn_uxai import ExplanationUncertainty
        X = np.random.default_rng(0).normal(size=(200, 16))
        {statement}
    """
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    process = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert message in process.stderr


def test_result_exceeding_available_memory_raises_memory_error(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1e8))
    X, y = make_numeric_data("regression", n_features=50)
    explainer = ExplanationUncertainty([Ridge()]).fit(X, y)
    rows = np.broadcast_to(X[0], (100_000, 50))
    with pytest.raises(MemoryError, match=r"needs 0.2 GB, but only 0.1 GB is free. Pass fewer"):
        explainer.explain(rows)
    assert explainer.transform(rows).shape == rows.shape


@pytest.fixture(scope="module")
def explainer_and_rows():
    X, y = make_numeric_data(n_features=8)
    models = [
        RandomForestClassifier(3),
        LogisticRegression(),
        GaussianNB(),
        MLPClassifier((8,), max_iter=9),
    ]
    return ExplanationUncertainty(models, background=10, random_state=0).fit(X, y), X[:24]


def test_threads_sharing_one_estimator_equal_serial_run(explainer_and_rows):
    explainer, X = explainer_and_rows
    with threadpool_limits(2, "blas"):
        initial_limits = threadpool_info()
        with ThreadPoolExecutor(6) as executor:
            actual = np.concatenate(list(executor.map(explainer.transform, np.split(X, 12))))
        assert threadpool_info() == initial_limits
    np.testing.assert_allclose(actual, explainer.transform(X), atol=1e-14)


@requires_linux
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_workers_equal_serial_run(explainer_and_rows):
    explainer, X = explainer_and_rows
    expected = explainer.transform(X)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        actual = pool.map_async(explainer.transform, np.split(X, 2)).get(timeout=120)
    np.testing.assert_allclose(np.concatenate(actual), expected, atol=1e-14)


class ProcessLoggingClassifier(GaussianNB):
    """Logs the ID of each process that unpickles it.

    If the file "exit_flag" exists, the next process that predicts deletes it and exits.
    """

    log_directory = None

    def __setstate__(self, state):
        super().__setstate__(state)
        if self.log_directory:
            with Path(self.log_directory, "process_ids").open("a") as log:
                print(os.getpid(), file=log)

    def predict_proba(self, X):
        if self.log_directory and Path(self.log_directory, "exit_flag").exists():
            Path(self.log_directory, "exit_flag").unlink()
            os._exit(1)
        return super().predict_proba(X)


@pytest.fixture(scope="module")
def dask_cluster():
    options = {
        "host": "127.0.0.1",
        "scheduler_port": 0,
        "dashboard_address": None,
        "silence_logs": logging.CRITICAL,
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local_cluster,
        Client(local_cluster) as client,
    ):
        # On a loaded machine, the memory manager may drop a worker's copy between two tasks.
        client.amm.stop()
        yield


allow_dask_warnings = pytest.mark.filterwarnings("default")


@pytest.mark.slow
@allow_dask_warnings
def test_fit_explain_and_rank_on_dask_equal_local_run(dask_cluster):
    X, y = make_people_frame()

    def compute_outputs(n_jobs):
        ensemble = UncertainEnsembleClassifier(
            add_encoder(RandomForestClassifier(3)), n_estimators=4, n_jobs=n_jobs
        )
        options = {"n_jobs": n_jobs, "random_state": 0}
        explainer = ExplanationUncertainty(ensemble, **options).fit(X, y)
        ranking = (
            StableRanker(FrozenEstimator(explainer.estimator_), **options).fit(X).explain(X[:40])
        )
        return explainer.explain(X[:40]).member_values, ranking.values, ranking.n_verified

    with parallel_config("dask"):
        actual = compute_outputs(-1)
    np.testing.assert_equal(actual, compute_outputs(None))


@allow_dask_warnings
def test_dask_workers_unpickle_model_once_and_recover_from_worker_exit(dask_cluster, tmp_path):
    X, y = make_numeric_data(n_rows=600)
    model = ProcessLoggingClassifier().fit(X, y)
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=9, random_state=0).fit(X)
    expected = explainer.transform(X)  # in ten batches
    model.log_directory = str(tmp_path)
    with parallel_config("dask"):
        np.testing.assert_array_equal(explainer.set_params(n_jobs=-1).transform(X), expected)
        process_ids = (tmp_path / "process_ids").read_text().split()
        assert 1 <= len(process_ids) == len(set(process_ids)) <= 2
        (tmp_path / "exit_flag").touch()
        np.testing.assert_array_equal(explainer.transform(X), expected)
    assert not (tmp_path / "exit_flag").exists()


@requires_linux
@pytest.mark.parametrize(
    ("encoder", "model"),
    [
        ((OneHotEncoder(handle_unknown="ignore"), ["zip"]), LogisticRegression()),
        slow_param((OneHotEncoder(), ["zip"]), DecisionTreeClassifier()),
        slow_param((HashingVectorizer(), "zip"), LogisticRegression(max_iter=2)),
    ],
    ids=["one-hot", "one-hot trees", "hashing"],
)
def test_wide_sparse_encodings_stay_sparse(encoder, model):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"zip": rng.integers(5000, size=10_000).astype(str)})
    X["a"] = rng.normal(size=10_000)
    model = make_pipeline(make_column_transformer(encoder, remainder="passthrough"), model)
    ensemble = UncertainEnsembleClassifier(model, n_estimators=4, random_state=0)
    frozen_ensemble = FrozenEstimator(ensemble.fit(X, X.a + rng.normal(size=10_000) > 0))
    StableRanker(frozen_ensemble, background=9, random_state=0).fit(X).explain(X[:3])  # JIT warm-up
    tracemalloc.start()
    StableRanker(frozen_ensemble, random_state=0).fit(X).explain(X[:3])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 150e6  # one dense background takes 250 MB
