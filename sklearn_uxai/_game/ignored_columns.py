"""Finds the columns that no member reads, so that their values are never stored or shown."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from sklearn import ensemble, linear_model, multiclass, multioutput, semi_supervised
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import RFE

from sklearn_uxai._game.member import Member
from sklearn_uxai._models.extraction import are_outputs_close
from sklearn_uxai._models.introspection import get_library_name, has_custom_code
from sklearn_uxai._models.pipelines import (
    find_unused_columns,
    get_output_names,
    split_pipeline,
    trace_columns,
)
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.scikit_learn.wrappers import get_summands, get_wrapped_models
from sklearn_uxai._models.training import list_estimators
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.edits import sample_masked_rows
from sklearn_uxai._tables.frames import FrameTable
from sklearn_uxai._typing import Indices

# Enough rows for a step to show what it reads, at a small cost relative to a fit.
_INSPECTED_ROW_COUNT = 256
# Most columns that a model reads fail a trial on this many rows, which is quick.
_N_SCREENING_ROWS = 4
# Code may read a column only for rare combinations of the others, which masking creates.
_N_MASKED_ROWS = 2048
# The default of `IgnoredColumns`, with an integer dtype so that it can index.
_NO_COLUMNS = np.empty(0, np.intp)
# Like the wrappers of `get_wrapped_models`, these pass every column unchanged to `estimator_`.
_SINGLE_MODEL_WRAPPERS = linear_model.RANSACRegressor, semi_supervised.SelfTrainingClassifier
# These pass every column unchanged to each of `estimators_`.
_MULTI_MODEL_WRAPPERS = (
    ensemble.AdaBoostClassifier,
    ensemble.AdaBoostRegressor,
    multiclass.OneVsOneClassifier,
    multiclass.OutputCodeClassifier,
    multioutput.MultiOutputRegressor,
)


class IgnoredColumns(NamedTuple):
    """The columns that no member reads, and those among them that must not hold missing values."""

    indices: Indices = _NO_COLUMNS
    placeholder_indices: Indices = _NO_COLUMNS

    def clear_values(self, rows: Table) -> Table:
        """Replace the values in these columns with missing values, or else with a constant."""
        if not len(self.indices):
            return rows
        missing_indices = np.setdiff1d(self.indices, self.placeholder_indices)
        return rows.clear_columns(missing_indices).fill_placeholders(self.placeholder_indices)


def sample_inspected_rows(table: Table) -> Table:
    """Return the rows on which a model is inspected for the columns and the index that it reads."""
    row_indices = np.random.default_rng(0).permutation(len(table))[:_INSPECTED_ROW_COUNT]
    return table.take(np.sort(row_indices))


def find_ignored_columns(
    members: Sequence[Member],
    representative_members: Sequence[Member],
    rows: Table,
    candidates: list[int] | None = None,
) -> IgnoredColumns:
    """Return the `candidates`, by default all columns, that no member reads or needs filled."""
    if candidates is None:
        candidates = list(range(rows.shape[1]))
    rng = np.random.default_rng(0)
    get_masked_rows = cache(lambda: as_table(sample_masked_rows(rows, _N_MASKED_ROWS, rng)))
    for member in members:
        used_columns, is_conclusive = _trace_used_columns(
            member.steps, member.model, np.arange(rows.shape[1]), rows.names
        )
        candidates = [
            j
            for j in candidates
            if j not in used_columns
            or (not is_conclusive and _is_never_accessed(member, rows, get_masked_rows, j))
        ]
        if not candidates:
            return IgnoredColumns()

    # An integer array has no missing value to try, but later rows may come as floats.
    needs_placeholders = isinstance(rows.native, np.ndarray) and rows.native.dtype.kind not in "fO"

    def is_accepted(columns: IgnoredColumns) -> bool:
        if needs_placeholders and len(columns.placeholder_indices) < len(columns.indices):
            return False
        return all(
            _is_invariant_to_edit(member, rows, lambda table: columns.clear_values(table).native)
            for member in representative_members
        )

    return _choose_replacements(np.array(candidates, np.intp), is_accepted)


def _choose_replacements(
    indices: Indices, is_accepted: Callable[[IgnoredColumns], bool]
) -> IgnoredColumns:
    """Clear the columns with missing values or constants, bisecting if neither is accepted."""
    for columns in (IgnoredColumns(indices), IgnoredColumns(indices, indices)):
        if is_accepted(columns):
            return columns
    if len(indices) == 1:
        return IgnoredColumns()
    halves = [_choose_replacements(half, is_accepted) for half in np.array_split(indices, 2)]
    columns = IgnoredColumns(*map(np.concatenate, zip(*halves, strict=True)))
    return columns if is_accepted(columns) else halves[0]


def _trace_used_columns(
    steps: tuple[Any, ...], model: Any, source_columns: Indices, names: list[Any] | None
) -> tuple[set[int], bool]:
    """Return the columns that may reach `model`, and whether the structure proves that they do.

    `source_columns` maps the input columns of `steps` to the user's columns.
    """
    for index, step in enumerate(steps):
        traced_columns = trace_columns(step, source_columns, names)
        if traced_columns is None:
            unused_indices = list(find_unused_columns(step, names, len(source_columns)))
            used_columns = np.delete(source_columns, unused_indices)
            return set(used_columns.tolist()), not _may_drop_columns([*steps[index:], model])
        source_columns = traced_columns
        names = get_output_names(step, len(source_columns))
    if isinstance(model, RFE):
        return set(source_columns[model.support_].tolist()), True
    submodels = _get_submodels(model)
    if not submodels:
        unused_indices = list(get_adapter(model).get_ignored_columns(model))
        used_columns = np.delete(source_columns, unused_indices)
        return set(used_columns.tolist()), not _may_drop_columns([model])
    traces = [_trace_used_columns(*submodel, source_columns, names) for submodel in submodels]
    column_sets, conclusive_flags = zip(*traces, strict=True)
    return set().union(*column_sets), all(conclusive_flags)


def _get_submodels(model: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Return each submodel's steps and final model, if `model` reads columns only through them."""
    if not get_adapter(model).uses_library_predict(model) or getattr(model, "passthrough", False):
        return []
    if isinstance(model, _SINGLE_MODEL_WRAPPERS):
        return [split_pipeline(model.estimator_)]
    if isinstance(model, _MULTI_MODEL_WRAPPERS):
        return list(map(split_pipeline, model.estimators_))
    is_bagging = isinstance(model, ensemble.BaggingClassifier | ensemble.BaggingRegressor)
    if is_bagging or hasattr(model, "predict_members"):
        return [(steps, submodel) for steps, submodel, _ in get_summands(model)]
    return list(map(split_pipeline, get_wrapped_models(model)))


def _may_drop_columns(estimators: list[Any]) -> bool:
    return has_custom_code(estimators) or any(
        isinstance(estimator, ColumnTransformer)
        or get_library_name(type(estimator)) in ("skrub", "catboost", "interpret", "optbinning")
        for estimator in list_estimators(estimators)
        if hasattr(estimator, "transform")
        or estimator.get_params(deep=False).keys() & {"ignored_features", "exclude"}
    )


class _UnreadableValue:
    """A sentinel entry that can be copied, but raises when its value is accessed."""

    def _raise_error(self, *_: object) -> NoReturn:
        raise RuntimeError("The column was read.")

    __eq__ = _raise_error
    __hash__ = _raise_error
    __bool__ = _raise_error
    __str__ = _raise_error
    __repr__ = _raise_error
    __float__ = _raise_error
    __index__ = _raise_error


def _is_never_accessed(
    member: Member, rows: Table, get_masked_rows: Callable[[], Table], column_index: int
) -> bool:
    """Return whether `member` predicts the same with one column removed, or made unreadable.

    Code can select a number for some rows without accessing its value, so only columns of labels
    or of unique integers are made unreadable.
    """
    trials: list[Callable[[Table], Any]] = []
    if isinstance(rows, FrameTable):
        trials.append(partial(FrameTable.drop_column, column_index=column_index))  # type: ignore[arg-type]
    can_hold_objects = isinstance(rows, FrameTable) or rows.native.dtype == object
    if can_hold_objects and is_identifier(rows, column_index):
        trials.append(partial(_make_column_unreadable, column_index=column_index))
    for sample in (rows.take(slice(_N_SCREENING_ROWS)), rows):
        trials = [trial for trial in trials if _is_invariant_to_edit(member, sample, trial)]
    if not trials:
        return False
    # `isna` reads a column without accessing its values.
    outputs = _predict_or_none(member, rows.clear_columns(np.array([column_index])))
    if outputs is not None and not are_outputs_close(outputs, member.predict_rows(rows.native)):
        return False
    masked_rows = get_masked_rows()
    if _predict_or_none(member, masked_rows) is None:  # it needs the index, or whole groups
        return True
    return any(_is_invariant_to_edit(member, masked_rows, trial) for trial in trials)


def is_identifier(rows: Table, column_index: int) -> bool:
    """Return whether a column could identify rows: it holds labels, times or unique integers."""
    values = rows.get_column(column_index)
    return values.dtype != float or len(np.unique(values[values % 1 == 0])) == len(values)


def _predict_or_none(member: Member, rows: Table) -> NDArray[Any] | None:
    with suppress(Exception):
        return member.predict_rows(rows.native)
    return None


def _make_column_unreadable(rows: Table, column_index: int) -> Any:
    sources = np.tile(np.arange(len(rows))[:, None], rows.shape[1])
    return rows.compose_rows(sources, {column_index: np.full(len(rows), _UnreadableValue())}).native


def _is_invariant_to_edit(member: Member, rows: Table, edit: Callable[[Table], Any]) -> bool:
    with suppress(Exception):  # the container may not support the edit
        return has_same_predictions(member, rows, edit(rows))
    return False


def has_same_predictions(member: Member, rows: Table, edited_rows: Any) -> bool:
    """Return whether `member` accepts `edited_rows`, and returns the same outputs as for `rows`."""
    try:
        return are_outputs_close(member.predict_rows(edited_rows), member.predict_rows(rows.native))
    except Exception:
        return False
