"""The engine, which rebuilds a game from the fitted state and runs tasks on it."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Generic, Protocol

from sklearn_uxai._engine.executor import BatchExecutor, ModelChecks, SolverT_co
from sklearn_uxai._engine.fingerprint import AttributeSnapshot, ModelFingerprint
from sklearn_uxai._engine.output_variances import OutputVariances, measure_output_variances
from sklearn_uxai._engine.state import FittedModels, FittedState
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.verification import SpotCheckedMembers
from sklearn_uxai._models.introspection import has_frozen_model
from sklearn_uxai._runtime.memory import check_memory
from sklearn_uxai._runtime.parallel import limit_blas_threads
from sklearn_uxai._shapley.background_variance import MIN_PILOT_ROWS
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._tables.records import RecordReader
from sklearn_uxai.explainers._base import Requirements


class Method(Protocol[SolverT_co]):
    """An estimator's algorithm, whose solver the engine caches between calls."""

    @property
    def requirements(self) -> Requirements:
        """What the method requires of `fit`."""

    def prepare_solver(self, game: Game, design: ResamplingDesign) -> SolverT_co:
        """Do the work that does not depend on the rows, or raise if the game is unsuitable."""


class Engine(Generic[SolverT_co]):
    """The objects that derive from the fitted state and models. It is never pickled.

    Each is built on first use, so an unpickled estimator can predict without building its game.
    `fit` passes the `game` that it has built already.
    """

    def __init__(
        self,
        state: FittedState,
        models: FittedModels,
        method: Method[SolverT_co],
        game: Game | None = None,
    ) -> None:
        self.state = state
        self.models = models
        self.method = method
        self._game = game
        self._snapshot = AttributeSnapshot.from_loaded_models([] if game else models.models)
        self._executor: BatchExecutor[SolverT_co] | None = None

    @cached_property
    def member_set(self) -> MemberSet:
        return self.models.collect_members(self.state)

    @property
    def game(self) -> Game:
        if self._game is None:
            self._snapshot.check_current()
            with limit_blas_threads(is_single_threaded=True):
                self._game = self.state.build_game(self.member_set)
        return self._game

    @cached_property
    def design(self) -> ResamplingDesign:
        """The members' resampling design, with what was measured on the background."""
        variances = self.state.retraining_variance._asdict()
        del variances["mean_variance_fractions"]
        design = replace(self.member_set.design, **variances)
        if self.game.n_background < MIN_PILOT_ROWS:
            return design
        return design.refine_ratios(self.game.validation_outputs)

    @cached_property
    def output_variances(self) -> OutputVariances:
        """The variances of every output, if the models are multi-output."""
        fractions = self.state.retraining_variance.mean_variance_fractions
        return measure_output_variances(self.game, self.member_set, self.design, fractions)

    @cached_property
    def novelty_profile(self) -> ColumnProfile:
        """The training columns' profile, in which no value of a dropped column is novel."""
        return self.state.schema.profile.clear_column_statistics(self.game.dropped_columns)

    @cached_property
    def record_reader(self) -> RecordReader:
        """Converts records to rows like the background's."""
        schema = self.state.schema
        if schema.layout.column_names is not None:
            raise TypeError(
                "explain_record needs a model of a table, but this one was fitted on texts or "
                "images. Pass explain a batch of one."
            )
        rows = self.state.background.rows
        keys = rows.names or schema.get_column_names()
        ignored_columns = schema.ignored_columns.indices.tolist()
        return RecordReader(rows, keys, self.novelty_profile, ignored_columns)

    def get_executor(self) -> BatchExecutor[SolverT_co]:
        """Return the executor of `method`, creating it on first use."""
        if self._executor is None:
            with limit_blas_threads(is_single_threaded=True):
                prepare_solver = partial(self.method.prepare_solver, design=self.design)
                self._executor = BatchExecutor(self.game, prepare_solver, self._create_checks())
        return self._executor

    def _create_checks(self) -> ModelChecks:
        n_representatives = len(self.member_set.representative_members)
        fingerprint = None
        # Nothing outside the estimator refers to a deployed model's retrained models.
        model_count = 1 if self.design.is_deployed else n_representatives
        large_batch_count = n_representatives
        if any(map(has_frozen_model, self.models.models)):
            fingerprint = ModelFingerprint(self.models.models, model_count, self.game)
            if not self.design.is_deployed:  # the user may edit any member of a frozen ensemble
                large_batch_count = self.game.n_members
        schema = self.state.schema
        return ModelChecks(
            n_representatives,
            SpotCheckedMembers(list(range(model_count)), list(range(large_batch_count))),
            schema.ignored_columns,
            schema.reads_index,
            fingerprint,
        )

    def get_output_name(self, game: Game) -> str:
        """Return the name of what `game` explains, as a result's `output`."""
        return self._output_names[game.output.is_raw]

    @cached_property
    def _output_names(self) -> dict[bool, str]:
        return {is_raw: self.member_set.get_output_name(is_raw) for is_raw in (False, True)}

    def check_target(self) -> None:
        """Raise if the model has several outputs, of which `target` selects none."""
        if self.state.output.requires_target:
            raise ValueError(
                f"The model has {self.state.output.n_outputs} outputs, but target=None. Set target "
                "to the index of the one to explain, or use "
                "ExplanationUncertainty.explain_targets for all."
            )

    def check_result_size(self, row_count: int, array_count: int) -> None:
        """Raise unless `array_count` arrays of (row, feature) floats fit in memory."""
        check_memory(
            array_count * row_count * self.state.schema.n_features,
            f"The result for {row_count:,} rows",
            "Pass fewer rows at a time, or use transform, which needs the least memory.",
        )
