"""The protocol that every computation on rows implements."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from sklearn_uxai._engine.batch_arrays import ArraysT, join_batches
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import (
    BatchExecutor,
    BatchOptions,
    BatchSolver,
    ExecutionOptions,
    SolverT,
)
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._tables import Table

EngineSolverT = TypeVar("EngineSolverT", bound=BatchSolver)
ResultT = TypeVar("ResultT")


class BaseTask(ABC, Generic[EngineSolverT, SolverT, ArraysT, ResultT]):
    """A computation that workers solve batch by batch.

    The type parameters are the engine's solver, the task's solver, the dataclass of one batch's
    arrays (see `join_batches`), and the result. Workers share the task, or receive a pickle of it,
    so `solve_batch` must not modify it, and it keeps no reference to the engine.
    """

    @abstractmethod
    def create_executor(self, engine: Engine[EngineSolverT]) -> BatchExecutor[SolverT]:
        """Return the game and the solver."""

    def get_batch_options(self, executor: BatchExecutor[SolverT]) -> BatchOptions:
        """Return how the rows are batched."""
        return BatchOptions()

    @abstractmethod
    def solve_batch(self, solver: SolverT, batch: Batch) -> ArraysT:
        """Return a batch's arrays. A row's entries must not depend on the other rows."""

    @abstractmethod
    def build_result(
        self, arrays: ArraysT, engine: Engine[EngineSolverT], game: Game, rows: Table
    ) -> ResultT:
        """Return the result, given the joined arrays of all `rows` and the executor's `game`."""

    def run(
        self, engine: Engine[EngineSolverT], rows: Table, execution: ExecutionOptions
    ) -> ResultT:
        """Solve all rows, and build the result."""
        executor = self.create_executor(engine)
        batch_options = self.get_batch_options(executor)
        batches = executor.map_batches(self.solve_batch, rows, batch_options, execution)
        return self.build_result(join_batches(batches, len(rows)), engine, executor.game, rows)


class Task(BaseTask[SolverT, SolverT, ArraysT, ResultT]):
    """A task whose solver has the type of the engine's."""

    def create_executor(self, engine: Engine[SolverT]) -> BatchExecutor[SolverT]:
        """Return the game and the solver. By default they are the engine's."""
        return engine.get_executor()
