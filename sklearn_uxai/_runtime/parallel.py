"""Runs tasks in parallel, and limits native thread pools to avoid oversubscription."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from importlib import import_module
from typing import TypeVar
from uuid import uuid4

from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import LibController, ThreadpoolController

TaskT = TypeVar("TaskT")
ResultT = TypeVar("ResultT")

# The run ID of a thread that is not executing a parallel task.
_NO_RUN_ID = 0
# Identifies the call of `run_tasks` whose task this thread is executing.
_CURRENT_RUN_ID = ContextVar("current_run_id", default=_NO_RUN_ID)
# Runs whose caller raised or was interrupted. Threads cannot be killed, so workers poll this set.
_CANCELED_RUN_IDS: set[int] = set()


def run_tasks(
    function: Callable[[TaskT], ResultT],
    tasks: Iterable[TaskT],
    n_jobs: int | None,
    prefer: str | None = None,
) -> Iterator[ResultT]:
    """Yield `function(task)` for each task, in order. `n_jobs` and `prefer` are joblib's."""
    if effective_n_jobs(n_jobs) == 1:
        yield from map(function, tasks)
        return
    run_id = uuid4().int
    worker_function = function
    if dask_client := getattr(get_active_backend(prefer=prefer)[0], "client", None):
        # The result of a Dask task is sent to each worker once, and recomputed if a worker dies.
        pickler = import_module("cloudpickle")
        worker_function = dask_client.submit(
            pickler.loads, pickler.dumps(function), key=f"sklearn_uxai-{run_id}"
        )
    with limit_blas_threads(is_single_threaded=True):
        parallel = Parallel(n_jobs, prefer=prefer, return_as="generator", batch_size=1)
        try:
            # joblib does not scatter a tuple to Dask. Scattered data is lost if its worker dies.
            yield from parallel(
                delayed(_run_single_threaded)(worker_function, (task, run_id)) for task in tasks
            )
        except BaseException:
            _CANCELED_RUN_IDS.add(run_id)
            raise


def raise_if_interrupted() -> None:
    """Raise in a worker thread whose caller was interrupted. Long loops must call this."""
    if _CURRENT_RUN_ID.get() in _CANCELED_RUN_IDS:
        raise CancelledError


def _run_single_threaded(
    function: Callable[[TaskT], ResultT], task_and_run_id: tuple[TaskT, int]
) -> ResultT:
    """Run one task in a worker, with OpenMP limited to one thread."""
    task, run_id = task_and_run_id
    _CURRENT_RUN_ID.set(run_id)
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # its first call in a thread resets that thread's limit
    with get_openmp_pools().limit(limits=1):
        try:
            return function(task)
        finally:
            _CURRENT_RUN_ID.set(_NO_RUN_ID)


def get_openmp_pools() -> ThreadpoolController:
    """Return the controller of the loaded OpenMP libraries, whose limits are thread-local."""
    return _find_thread_pools(len(sys.modules))["openmp"]


class _BlasLimitState:
    """The active `limit_blas_threads` blocks, and the thread limits to restore after them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.requests: list[bool] = []  # for each active block, whether it requires one thread
        self.original_limits: list[tuple[LibController, int]] = []


# BLAS has one thread limit for the whole process, so concurrent callers share this state.
_BLAS_STATE = _BlasLimitState()
if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that another thread holds
    os.register_at_fork(after_in_child=lambda: setattr(_BLAS_STATE, "lock", threading.Lock()))


@contextmanager
def limit_blas_threads(*, is_single_threaded: bool) -> Iterator[None]:
    """Restore the BLAS thread limit after the block. If `is_single_threaded`, set it to 1.

    For small matrix products, the overhead of BLAS threads exceeds their benefit. Models such as
    nearest neighbors set and reset the limit themselves, and concurrent calls leave it at 1.
    """
    libraries = _find_thread_pools(len(sys.modules))["blas"].lib_controllers
    with _BLAS_STATE.lock:
        if not _BLAS_STATE.requests:
            _BLAS_STATE.original_limits = [(x, x.get_num_threads()) for x in libraries]
        if is_single_threaded and not any(_BLAS_STATE.requests):
            for library in libraries:
                library.set_num_threads(1)
        _BLAS_STATE.requests.append(is_single_threaded)
    try:
        yield
    finally:
        with _BLAS_STATE.lock:
            _BLAS_STATE.requests.remove(is_single_threaded)
            if not any(_BLAS_STATE.requests):
                for library, limit in _BLAS_STATE.original_limits:
                    library.set_num_threads(limit)


@lru_cache(maxsize=1)
def _find_thread_pools(n_modules: int) -> dict[str, ThreadpoolController]:
    """Scan the loaded libraries, which is slow. The result is cached until `n_modules` changes."""
    controller = ThreadpoolController()
    return {api: controller.select(user_api=api) for api in ("blas", "openmp")}
