"""Checks a request for counterfactuals, runs the search, and builds the result."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor
from sklearn_uxai._engine.feature_groups import find_column
from sklearn_uxai._engine.task import BaseTask
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Solver
from sklearn_uxai._persistence.frames import MAX_SCALE_LEVELS
from sklearn_uxai._results.counterfactuals import Counterfactuals
from sklearn_uxai._runtime.parallel import limit_blas_threads
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.edits import replace_entries
from sklearn_uxai._tasks.counterfactuals.donors import NO_DONOR, Donors
from sklearn_uxai._tasks.counterfactuals.goal_factory import create_goal_factory
from sklearn_uxai._tasks.counterfactuals.goals import Goal
from sklearn_uxai._tasks.counterfactuals.solver import CounterfactualArrays, CounterfactualSolver
from sklearn_uxai._typing import Indices

# A smaller background, such as one mean row, offers too few values to copy.
_MIN_DONORS = 10
# One step of a row's search holds (edit, feature) arrays, which grow with n_features ** 2.
_MAX_FEATURES = 1000
# The rows that are sampled from `data` as donors, which bounds the time for distances.
# tests/estimators/test_counterfactuals.py checks this and the next two limits, on a rare goal.
_DONOR_SAMPLE_SIZE = 4096
# Feasible rows are added to that sample up to this count, so that a rare goal has donors nearby.
_MIN_FEASIBLE_DONORS = 512
# Bounds the rows of `data` that are predicted to find those.
_MAX_SCANNED_ROWS = 100_000
# A column that the model ignores is more likely an identifier, so a stored result keeps its unused
# categories only up to this count, and not up to `MAX_SCALE_LEVELS`.
_MAX_IGNORED_LEVELS = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class CounterfactualRequest:
    """The arguments of `counterfactuals`.

    Attributes
    ----------
    user_rows : Table
        `X` in its original container, in which the changed rows are returned.
    column_names : list
        The name of each column.
    data : Table or None
        The parameter of that name, in the training set's container.
    """

    user_rows: Table
    column_names: list[Any]
    goal: Any
    fixed: Any
    ranges: Mapping[Any, Any]
    max_changes: int
    data: Table | None


class CounterfactualTask(
    BaseTask[Solver, CounterfactualSolver, CounterfactualArrays, Counterfactuals]
):
    """Finds a few edits of each row that meet a goal."""

    def __init__(self, engine: Engine[Solver], request: CounterfactualRequest) -> None:
        schema = engine.state.schema
        game = engine.game
        has_texts = schema.layout.vectorizer is not None
        _check_game(game, has_texts, has_data=request.data is not None)
        find_columns = partial(
            _find_columns,
            column_indices={name: j for j, name in enumerate(request.column_names)},
            column_feature_names=schema.feature_names[schema.column_to_feature],
        )
        column_ranges = {
            j: allowed_range
            for key, allowed_range in request.ranges.items()
            for j in find_columns(key, "ranges")
        }
        fixed = () if request.fixed is None else request.fixed
        fixed_keys = [fixed] if isinstance(fixed, str | Integral) else fixed
        fixed_columns = [j for key in fixed_keys for j in find_columns(key, "fixed")]
        self._request = request
        self._create_goal = create_goal_factory(request.goal, engine)
        if request.data is not None:
            data = schema.ignored_columns.clear_values(request.data)
            game = _create_donor_game(game, data, self._create_goal)
        self._game = game
        self._donors = Donors(
            game.background.rows, game.column_to_feature, fixed_columns, column_ranges
        )

    def create_executor(self, engine: Engine[Solver]) -> BatchExecutor[CounterfactualSolver]:
        prepare_solver = partial(
            CounterfactualSolver,
            create_goal=self._create_goal,
            donors=self._donors,
            max_changes=self._request.max_changes,
        )
        with limit_blas_threads(is_single_threaded=False):
            return engine.get_executor().with_solver(prepare_solver, self._game)

    @staticmethod  # so that workers do not receive all of the user's rows
    def solve_batch(solver: CounterfactualSolver, batch: Batch) -> CounterfactualArrays:
        return solver.solve_batch(batch)

    def build_result(
        self, arrays: CounterfactualArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> Counterfactuals:
        request = self._request
        row_shape = engine.state.schema.layout.shape
        ignored_columns = engine.state.schema.ignored_columns.indices
        column_donors = arrays.donor_indices[:, game.column_to_feature]
        column_donors[:, ignored_columns] = NO_DONOR
        changed_rows = replace_entries(request.user_rows, self._donors.rows, column_donors)
        labels = engine.member_set.labels[arrays.label_indices]
        predictions = game.member_weights.compute_mean(arrays.member_outputs)
        prediction_std = game.member_weights.compute_std(arrays.member_outputs)
        return Counterfactuals(
            index=rows.index,
            rows=changed_rows.reshape(-1, *row_shape) if row_shape else changed_rows,
            found=arrays.is_found,
            has_margin=arrays.has_margin,
            identifier_columns=_find_identifier_columns(request.user_rows, ignored_columns),
            n_changed=(arrays.donor_indices >= 0).sum(axis=1),
            feature_values=request.user_rows.get_display_values().copy(),
            new_feature_values=as_table(changed_rows).get_display_values(),
            predictions=predictions[:, 0],
            new_predictions=predictions[:, 1],
            prediction_std=prediction_std[:, 0],
            new_prediction_std=prediction_std[:, 1],
            member_predictions=game.member_weights.select_retrained(arrays.member_outputs),
            target=labels[:, 0],
            new_target=labels[:, 1],
            feature_names=np.array(list(map(str, request.column_names)), object),
            goal=tuple(request.goal) if isinstance(request.goal, list) else request.goal,
            output=engine.get_output_name(game),
        )


def _find_identifier_columns(rows: Table, ignored_columns: Indices) -> Indices:
    """Return the categorical columns with so many categories that they may identify rows."""
    categories = [getattr(dtype, "categories", ()) for dtype in getattr(rows.native, "dtypes", [])]
    # polars' `Categorical` has a shared mapping, of which it stores only the labels in use.
    level_counts = np.array([len(x) if isinstance(x, Sized) else 0 for x in categories])
    is_ignored = np.isin(np.arange(len(level_counts)), ignored_columns)
    return np.flatnonzero(
        level_counts > np.where(is_ignored, _MAX_IGNORED_LEVELS, MAX_SCALE_LEVELS)
    )


def _check_game(game: Game, has_texts: bool, has_data: bool) -> None:
    if has_texts:
        raise ValueError(
            "X contains texts, which have no counterfactuals: a text cannot be rebuilt from "
            "changed terms."
        )
    if game.n_features > _MAX_FEATURES:
        raise ValueError(
            f"Counterfactuals take at most {_MAX_FEATURES:,} features, but X has "
            f"{game.n_features:,}. Join columns with feature_groups."
        )
    if not has_data and game.n_background < _MIN_DONORS:
        raise ValueError(
            "With data=None, new values come from the background, which needs at least "
            f"{_MIN_DONORS} rows but has {game.n_background}. Pass the training rows as data."
        )


@limit_blas_threads(is_single_threaded=False)
def _create_donor_game(game: Game, data: Table, create_goal: Callable[[Game], Goal]) -> Game:
    """Return `game` with a sample of `data` as background, plus feasible rows if those are rare."""
    shuffled_indices = np.random.default_rng(game.seed).permutation(len(data))[:_MAX_SCANNED_ROWS]
    split_indices = range(_DONOR_SAMPLE_SIZE, len(shuffled_indices), _DONOR_SAMPLE_SIZE)
    donor_indices, *remaining_chunks = np.split(shuffled_indices, split_indices)
    sample_game = game.with_background(data.take(donor_indices))
    goal = create_goal(sample_game)
    feasible_count = np.count_nonzero(goal.compute_violation(sample_game.background_outputs) <= 0)
    for chunk in remaining_chunks:
        if feasible_count >= _MIN_FEASIBLE_DONORS:
            break
        outputs = game.with_background(data.take(chunk)).background_outputs
        is_feasible = goal.compute_violation(outputs) <= 0
        added_indices = chunk[is_feasible][: _MIN_FEASIBLE_DONORS - feasible_count]
        donor_indices = np.concatenate([donor_indices, added_indices])
        feasible_count += len(added_indices)
    if len(donor_indices) > _DONOR_SAMPLE_SIZE:
        return game.with_background(data.take(donor_indices))
    return sample_game


def _find_columns(
    key: Any,
    parameter: str,
    column_indices: dict[Any, int],
    column_feature_names: NDArray[np.object_],
) -> list[int]:
    """Return the column indices for `key`: a column's name or index, or a feature group's name."""
    if (column := find_column(key, column_indices)) is not None:
        return [column]
    if columns := [j for j, name in enumerate(column_feature_names) if name == key]:
        return columns
    raise ValueError(f"{parameter} names {key!r}, which is neither a column nor a feature group.")
