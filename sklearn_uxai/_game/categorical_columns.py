"""Finds the columns that the members treat as categorical."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._game.member import Member
from sklearn_uxai._models.pipelines import CATEGORY_ENCODERS, split_pipeline, trace_columns
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.scikit_learn.wrappers import get_wrapped_models
from sklearn_uxai._models.training import list_estimators
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats, Indices

# A column's effect can depend on the other columns, so its values are tried in several rows.
_N_TRIAL_ROWS = 16
# Bounds the predictions for a column of many distinct integers.
_N_TRIAL_LEVELS = 8
# Added to an integer code, this gives a value that is no code and that rounds back to it.
_TRIAL_OFFSET = 0.25


def find_categorical_columns(members: Sequence[Member], table: Table) -> set[int]:
    """Return the columns that some member's encoder or model declares to be categorical."""
    categorical_columns: set[int] = set()
    for member in members:
        _collect_categorical_columns(
            member.steps, member.model, np.arange(table.shape[1]), table.names, categorical_columns
        )
    return categorical_columns


def _collect_categorical_columns(
    steps: tuple[Any, ...],
    model: Any,
    source_columns: Indices,
    names: list[Any] | None,
    categorical_columns: set[int],
) -> None:
    """Add to `categorical_columns`. `source_columns` maps the steps' input to the table."""

    def add_encoded_columns(transformer: Any, columns: Indices) -> None:
        if isinstance(transformer, CATEGORY_ENCODERS):
            categorical_columns.update(columns.tolist())

    for step in steps:
        traced_columns = trace_columns(step, source_columns, names, add_encoded_columns)
        if traced_columns is None:
            return
        source_columns = traced_columns
        names = None
    declared_columns = list(get_adapter(model).get_categorical_columns(model))
    categorical_columns.update(source_columns[declared_columns].tolist())
    for wrapped_model in get_wrapped_models(model):
        _collect_categorical_columns(
            *split_pipeline(wrapped_model), source_columns, names, categorical_columns
        )


def find_lookup_columns(member: Member, table: Table) -> set[int]:
    """Return the integer-valued columns that `member` uses as lookup keys."""
    is_single_library_model = (
        not member.has_custom_code and len(list_estimators(member.estimators)) <= 1
    )
    if is_single_library_model:
        return set()
    return {j for j in range(table.shape[1]) if _is_lookup_column(member, table, j)}


def _is_lookup_column(member: Member, table: Table, column_index: int) -> bool:
    """Test `member` on values between the integer codes of `column_index`.

    On those, a lookup raises or returns one default. An embedding may also round down, which no
    other layer of a network does.
    """
    values = table.get_column(column_index)
    if values.dtype != float:
        return False
    levels = np.unique(values[np.isfinite(values)])
    if len(levels) < 2 or np.any(np.mod(levels, 1)):
        return False
    levels = levels[:: ceil(len(levels) / _N_TRIAL_LEVELS)]
    predict_entries = partial(_predict_with_entries, member, table, column_index)
    try:
        level_outputs = predict_entries(levels)
        offset_outputs = predict_entries(levels + _TRIAL_OFFSET)
        if not np.ptp(level_outputs, axis=1).any():
            return False
        if member.adapter.is_network and (level_outputs == offset_outputs).all():
            return True
        if np.ptp(offset_outputs, axis=1).any():
            return False
        return bool((predict_entries(levels - _TRIAL_OFFSET) == offset_outputs).all())
    except Exception:
        return True


def _predict_with_entries(
    member: Member, table: Table, column_index: int, entries: Floats
) -> NDArray[Any]:
    """Return (row, entry, class) outputs of the first rows, with each entry in one column."""
    rows = np.arange(min(len(table), _N_TRIAL_ROWS)).repeat(len(entries))
    edited_rows = table.compose_rows(
        np.tile(rows[:, None], table.shape[1]), {column_index: np.resize(entries, len(rows))}
    )
    outputs = member.predict_rows(edited_rows.native)
    return outputs.reshape(-1, len(entries), outputs.shape[1])
