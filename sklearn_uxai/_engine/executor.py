"""Splits rows into batches of bounded size, and solves them on the workers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import pairwise
from math import ceil
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import NDArray
from tqdm import tqdm

from sklearn_uxai._engine.batch_arrays import ArraysT
from sklearn_uxai._engine.fingerprint import ModelFingerprint
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.builder import rebuild_game
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.ignored_columns import IgnoredColumns, has_same_predictions
from sklearn_uxai._game.member import Member
from sklearn_uxai._game.row_independence import check_rows_are_independent, with_index
from sklearn_uxai._game.verification import SpotCheckedMembers, find_mismatched_rows, is_small_batch
from sklearn_uxai._runtime.parallel import limit_blas_threads, run_tasks
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Indices

# Bounds the memory of a batch, at 64 MB of floats.
_MAX_ENTRIES_PER_BATCH = 2**23
# Fewer rows than this do not amortize the overhead of a worker.
_MIN_ROWS_PER_WORKER = 8
# Nor does a smaller fraction of the solver's `batch_size`, which is large for a fast solver.
_MIN_BATCH_FRACTION = 1 / 128
# A long job's first batch is divided by this, so that the progress bar soon has a rate to show.
_FIRST_BATCH_DIVISOR = 4
# Enough background rows to change any statistic that a step computes from its batch.
_INDEPENDENCE_CHECK_ROWS = 32
# Shorter jobs need no progress bar.
_PROGRESS_DELAY_SECONDS = 2
# The background size for tasks that predict every background row for every coalition.
# It is a choice of cost. tests/results/test_quality.py runs `evaluate` on such subsamples.
_FIXED_SUBSAMPLE_SIZE = 100


class BatchSolver(Protocol):
    """What a method prepares for a game, before it gets any rows."""

    @property
    def batch_size(self) -> int:
        """Enough rows to amortize the overhead of a call."""


SolverT = TypeVar("SolverT", bound=BatchSolver)
SolverT_co = TypeVar("SolverT_co", bound=BatchSolver, covariant=True)
OtherSolverT = TypeVar("OtherSolverT", bound=BatchSolver)


class ExecutionOptions(NamedTuple):
    """The estimator's parameters that change no result."""

    n_jobs: int | None = None
    progress: str | bool = False


class BatchOptions(NamedTuple):
    """How the rows of a task are batched.

    Attributes
    ----------
    max_size : int
        The maximum number of rows in a batch, if it is below the solver's `batch_size`.
    is_balanced : bool
        Whether batch sizes may depend on `n_jobs`. False if the rows of a batch share draws.
    targets : ndarray or None
        The (row, output) outputs to explain, instead of the game's target. They broadcast.
    row_inputs : tuple of ndarray
        Arrays whose first axis is the rows, such as labels. Each batch receives only its entries.
    min_size : int
        The fewest rows of a batch that is created only to use more of `n_jobs`.
    """

    max_size: int = sys.maxsize
    is_balanced: bool = True
    targets: Indices | None = None
    row_inputs: tuple[NDArray[Any], ...] = ()
    min_size: int = 0


class ModelChecks(NamedTuple):
    """What every batch needs in order to repeat the checks of `fit`.

    Attributes
    ----------
    n_representatives : int
        The number of members, from the first, that cover every distinct model configuration.
    reads_index : bool
        Whether the model reads the frame's index, so that each row needs a separate game.
    """

    n_representatives: int
    spot_checked_members: SpotCheckedMembers
    ignored_columns: IgnoredColumns
    reads_index: bool
    fingerprint: ModelFingerprint | None


class _BatchInputs(NamedTuple):
    """The part of a call's per-row data that one worker receives."""

    rows: Table
    start: int
    targets: Indices | None
    row_inputs: tuple[NDArray[Any], ...]

    @classmethod
    def from_slice(cls, rows: Table, options: BatchOptions, start: int, stop: int) -> Self:
        row_inputs = tuple(array[start:stop] for array in options.row_inputs)
        targets = options.targets
        if targets is not None:
            targets = np.broadcast_to(targets, (len(rows), targets.shape[-1]))[start:stop].copy()
        batch_rows = rows if stop - start == len(rows) == 1 else rows.take(slice(start, stop))
        return cls(batch_rows, start, targets, row_inputs)


class BatchExecutor(Generic[SolverT_co]):
    """A game and its solver. This is all that workers receive, besides the task and the rows."""

    def __init__(
        self, game: Game, prepare_solver: Callable[[Game], SolverT_co], checks: ModelChecks
    ) -> None:
        self.game = game
        self.solver = prepare_solver(game)
        self._prepare_solver = prepare_solver
        self._checks = checks

    def with_game(self, game: Game) -> "BatchExecutor[SolverT_co]":
        """Return the executor of the same method for another game."""
        return BatchExecutor(game, self._prepare_solver, self._checks)

    def with_solver(
        self, prepare_solver: Callable[[Game], OtherSolverT], game: Game
    ) -> "BatchExecutor[OtherSolverT]":
        """Return the executor of another method, for a game of the same members."""
        return BatchExecutor(game, prepare_solver, self._checks)

    @cached_property
    def fixed_background_executor(self) -> "BatchExecutor[SolverT_co]":
        """The executor for tasks that visit every background row, and so need few of them."""
        if not self.game.background.is_subsampled:
            return self
        offset = RandomStream.FIXED_BACKGROUND_SUBSAMPLE.create_generator(self.game.seed).random()
        subsample = self.game.background_sampler.draw_sample(_FIXED_SUBSAMPLE_SIZE, offset)
        return self.with_game(self.game.with_background_subsample(subsample))

    @cached_property
    def black_box_executor(self) -> "BatchExecutor[SolverT_co]":
        """The executor for rows on which an extracted model does not match its member."""
        return self.with_game(self.game.as_black_box())

    def map_batches(
        self,
        solve_batch: Callable[[SolverT_co, Batch], ArraysT],
        rows: Table,
        batch_options: BatchOptions,
        execution: ExecutionOptions,
    ) -> Iterator[tuple[Indices, ArraysT]]:
        """Yield the row indices and the arrays of each batch."""
        if len(rows) == 1:  # a request should not pay for workers or a progress bar
            inputs = _BatchInputs.from_slice(rows, batch_options, 0, 1)
            yield from self._run_batch(solve_batch, inputs)
            return
        bounds = self._compute_batch_bounds(len(rows), batch_options, execution.n_jobs)
        results = run_tasks(
            partial(self._run_batch, solve_batch),
            (
                _BatchInputs.from_slice(rows, batch_options, start, stop)
                for start, stop in pairwise(bounds)
            ),
            execution.n_jobs if len(bounds) > 2 else 1,
            "threads",
        )
        with _create_progress_bar(len(rows), execution.progress) as progress_bar:
            for batch_results, row_count in zip(results, np.diff(bounds), strict=True):
                progress_bar.update(row_count)
                yield from batch_results

    def _compute_batch_bounds(
        self, row_count: int, options: BatchOptions, n_jobs: int | None
    ) -> list[int]:
        batch_size = min(self.solver.batch_size, options.max_size)
        n_workers = effective_n_jobs(n_jobs) if options.is_balanced else 1
        max_rows = max(1, min(batch_size, _MAX_ENTRIES_PER_BATCH // self.game.entries_per_row))
        min_rows = max(_MIN_ROWS_PER_WORKER, int(batch_size * _MIN_BATCH_FRACTION))
        min_count = row_count if self._checks.reads_index else ceil(row_count / max_rows)
        max_count = row_count // max(min_rows, options.min_size)
        balanced_count = min(ceil(min_count / n_workers) * n_workers, max_count)
        batch_count = max(min_count, balanced_count)
        bounds = np.linspace(0, row_count, batch_count + 1).astype(np.intp).tolist()
        is_long_job = options.is_balanced and batch_count > 2 * n_workers
        if is_long_job and bounds[1] >= _FIRST_BATCH_DIVISOR * min_rows:
            bounds.insert(1, bounds[1] // _FIRST_BATCH_DIVISOR)
        return bounds

    def _run_batch(
        self,
        solve_batch: Callable[[SolverT_co, Batch], ArraysT],
        inputs: _BatchInputs,
    ) -> list[tuple[Indices, ArraysT]]:
        rows, start, targets, row_inputs = inputs
        is_small_verified = self.game.verified_inputs is not None and is_small_batch(len(rows))
        with self._limit_threads(is_small_verified):
            spot_checked_members = self._check_fingerprint(start == 0, is_small_verified)
            executor = self
            if self._checks.reads_index:
                members = with_index(self.game.members, rows.index)
                executor = self.with_game(rebuild_game(self.game, members=members))
            cleared_rows = self._checks.ignored_columns.clear_values(rows)
            batch = Batch(executor.game, cleared_rows, start, targets, row_inputs)
            for member in executor.game.members[: self._checks.n_representatives]:
                if member.has_custom_code:
                    self._check_custom_code(member, rows, batch)
            return [
                (verified.row_indices, solve_batch(solver, verified))
                for solver, verified in executor._split_mismatched_rows(batch, spot_checked_members)
            ]

    def _limit_threads(self, is_small_verified: bool) -> AbstractContextManager[None]:
        # No matrix product of such a batch is large enough to use threads.
        if is_small_verified and self.game.are_outputs_margins:
            return nullcontext()
        # Black-box models may be large enough to gain from BLAS's threads.
        return limit_blas_threads(is_single_threaded=all(self.game.extracted_models))

    def _check_fingerprint(
        self, is_first_batch: bool, is_small_verified: bool
    ) -> SpotCheckedMembers:
        """Raise if a frozen model has changed, and return the members that need a spot check."""
        fingerprint = self._checks.fingerprint
        if fingerprint is None:
            return self._checks.spot_checked_members
        unedited_members = fingerprint.find_unedited_members()
        if is_first_batch and (
            not is_small_verified or fingerprint.may_have_changed(unedited_members)
        ):
            fingerprint.check_unchanged()
        return self._checks.spot_checked_members.omit_unedited(self.game, unedited_members)

    def _split_mismatched_rows(
        self, batch: Batch, spot_checked_members: SpotCheckedMembers
    ) -> Iterator[tuple[SolverT_co, Batch]]:
        """Yield the rows that pass verification, and the others in the black-box game."""
        fingerprint = self._checks.fingerprint
        is_mismatched = find_mismatched_rows(batch, spot_checked_members)
        if not np.count_nonzero(is_mismatched):
            yield self.solver, batch
            return
        if fingerprint and batch.game.verified_inputs:
            fingerprint.check_unchanged()
        if not is_mismatched.all():
            yield self.solver, batch.take(np.flatnonzero(~is_mismatched))
        try:
            fallback = self.black_box_executor
        except ValueError as error:
            error.add_note(
                "The extracted model does not match the model's predictions for "
                f"{is_mismatched.sum()} of these rows."
            )
            raise
        yield fallback.solver, batch.take(np.flatnonzero(is_mismatched), fallback.game)

    def _check_custom_code(self, member: Member, rows: Table, batch: Batch) -> None:
        """Repeat the checks of `fit`, since a step may act only on rows with missing values."""
        ignored_indices = self._checks.ignored_columns.indices
        if len(ignored_indices) and not has_same_predictions(member, batch.rows, rows.native):
            raise ValueError(
                "For these rows of X the model reads a column that it ignored in fit, and whose "
                "values were not stored. The ignored columns have the indices "
                f"{ignored_indices.tolist()}. Include such rows in the X passed to fit."
            )
        background_rows = self.game.background.rows.take(slice(_INDEPENDENCE_CHECK_ROWS))
        check_rows_are_independent(member, batch.rows.stack_rows(background_rows), len(batch))


def _create_progress_bar(row_count: int, progress: str | bool) -> tqdm:
    is_auto = progress == "auto"
    # None disables it outside a terminal. Notebooks get text, as tqdm's widget needs ipywidgets.
    disable = None if is_auto and "ipykernel" not in sys.modules else not progress
    delay = _PROGRESS_DELAY_SECONDS if is_auto else 0
    return tqdm(total=row_count, unit="row", delay=delay, disable=disable)
