"""The kernel cache, progress bars, thread limits and memory limits."""

import os
import shutil
import subprocess
import sys
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from threadpoolctl import threadpool_info, threadpool_limits

import sklearn_uxai
from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier
from sklearn_uxai._compiled import cache
from sklearn_uxai._compiled.kernel import kernel
from sklearn_uxai._runtime import memory
from tests.datasets import make_numeric_data

# A kernel that inlines a subroutine from another file.
KERNEL_SCRIPT = """
import numpy as np
from sklearn_uxai._compiled.activations import SIGMOID, apply_activation
units = np.zeros((1, 1))
apply_activation(SIGMOID, np.zeros(1), units, np.zeros((1, 1)))
print(units[0, 0], sum(apply_activation.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_kernel_cache_is_reused_until_source_changes_or_files_are_corrupted(tmp_path):
    def run_script():
        environment = {
            name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"
        }
        command = [sys.executable, "-B", "-c", KERNEL_SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    package_directory = tmp_path / "sklearn_uxai"
    shutil.copytree(
        Path(sklearn_uxai.__file__).parent, package_directory, ignore=lambda *_: ["__pycache__"]
    )
    (package_directory / "__init__.py").write_text("")  # avoids importing scikit-learn six times
    assert [run_script(), run_script()] == [["0.5", "0"], ["0.5", "1"]]
    links_path = package_directory / "_compiled" / "links.py"
    links_path.write_text(
        links_path.read_text().replace("return total * float", "return 3 * total * float")
    )
    assert run_script() == ["0.25", "0"]
    for suffix in ("nbi", "nbc"):
        for path in package_directory.rglob(f"*.{suffix}"):
            path.write_bytes(b"")
        assert run_script() == ["0.25", "0"]
    assert run_script() == ["0.25", "1"]


def test_progress_bar_is_shown_in_notebook_without_widgets(monkeypatch, capsys):
    X, y = make_numeric_data("regression")
    explainer = ExplanationUncertainty([Ridge()]).fit(X, y)
    progress_bar_class = sklearn_uxai._engine.executor.tqdm
    monkeypatch.setattr(
        "sklearn_uxai._engine.executor.tqdm",
        lambda **options: progress_bar_class(**options | {"delay": 0}),
    )
    explainer.explain(X)
    assert not capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    explainer.explain(X)
    assert "300/300" in capsys.readouterr().err
    assert progress_bar_class.__module__ == "tqdm.std"  # `tqdm.auto` warns on import


def test_progress_bar_first_batch_is_quarter_of_largest_batch(monkeypatch):
    X, y = make_numeric_data(n_rows=640, n_features=3)
    batch_sizes = []
    monkeypatch.setattr(
        sklearn_uxai._engine.executor.tqdm, "update", lambda _, n: batch_sizes.append(n)
    )
    ExplanationUncertainty([KNeighborsRegressor()], background=3).fit(X, y).explain(X)
    assert sum(batch_sizes) == 640
    assert batch_sizes[0] == max(batch_sizes) / 4


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_concurrent_calls_preserve_thread_limits(n_jobs):
    X, y = make_numeric_data("regression", n_features=3)
    # Brute-force nearest neighbors also set and restore the BLAS thread limit.
    models = [KNeighborsRegressor(algorithm="brute"), Ridge()]
    explainers = [
        ExplanationUncertainty([model], background=20, n_jobs=n_jobs).fit(X, y) for model in models
    ]
    with threadpool_limits(2, "blas"):
        initial_limits = threadpool_info()
        for _ in range(5):
            with ThreadPoolExecutor(4) as executor:
                attributions = list(
                    executor.map(lambda explainer: explainer.transform(X[:40]), explainers * 8)
                )
            assert threadpool_info() == initial_limits
    np.testing.assert_array_equal(attributions[0], attributions[2])


def test_failed_cache_write_does_not_load_previous_release(tmp_path, monkeypatch):
    source_path = tmp_path / "kernels.py"
    source_path.touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def call_release(factor):
        monkeypatch.setattr(cache, "_compute_source_digest", lambda: str(factor))
        namespace = {"__name__": "__main__", "FACTOR": factor}
        exec(compile("def scale(x): return FACTOR * x", source_path, "exec"), namespace)
        return kernel(namespace["scale"])(1.0)

    def fail_write(*arguments):
        raise OSError("disk full")

    assert call_release(2.0) == 2
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", fail_write)
        assert call_release(3.0) == 3
    assert call_release(3.0) == 3


@pytest.mark.slow
def test_kernels_compile_when_numba_jit_is_disabled(tmp_path):
    script = """
import numba
from sklearn.tree import DecisionTreeRegressor
from sklearn_uxai import ExplanationUncertainty
X = [[0.0, 0], [1, 0]]
print(ExplanationUncertainty([DecisionTreeRegressor()]).fit(X, [0, 4]).transform(X)[1, 0])
print(numba.config.DISABLE_JIT)
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["2.0", "1"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 3e8, "memory.current": 2e8}),
        ("0::/pod/job", {"pod/memory.max": 1e8, "pod/job/memory.max": "max"}),
        ("4:memory:/docker/1a2b", {"memory/memory.limit_in_bytes": 1e8}),
    ],
)
def test_result_above_cgroup_memory_limit_raises_memory_error(
    membership, files, tmp_path, monkeypatch
):
    for name, value in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(value if isinstance(value, str) else f"{value:.0f}\n")
    X, y = make_numeric_data("regression")
    explainer = ExplanationUncertainty(Ridge()).fit(X, y)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    with pytest.raises(MemoryError, match=r"only 0\.1 GB is free"):
        explainer.explain(np.zeros((200_000, 5)))


def test_peak_memory_for_many_classes_is_proportional_to_output_size():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 20))
    y = (X @ rng.normal(size=(20, 100))).argmax(axis=1)
    ensemble = UncertainEnsembleClassifier(LogisticRegression(max_iter=3), n_estimators=10)
    tracemalloc.start()
    ExplanationUncertainty(ensemble, random_state=0).fit(X, y)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # One float64 per member, row and class. Storing per-feature terms would take 20 times this.
    output_bytes = 8 * 10 * 2000 * 100
    assert peak_bytes < 8 * output_bytes
