"""Checks that a member's output for a row depends on that row's entries alone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._game.encoding import are_tables_close
from sklearn_uxai._game.member import Member
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.extraction import are_outputs_close
from sklearn_uxai._models.introspection import has_custom_code
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.pandas_frames import PandasTable

# The same message serves a model that returns other outputs and one that raises.
_BATCH_DEPENDENCE_MESSAGE = (
    "The estimator's prediction for a row is random, or depends on the other rows in the call, as "
    "it does if a step uses the batch's mean, ranks, categories or order. The attributions of a "
    "single row are then undefined. Compute such statistics in the step's fit."
)


def check_rows_are_independent(member: Member, rows: Table, subset_size: int) -> None:
    """Raise if the first `subset_size` rows get other outputs alone than in reversed `rows`."""
    subset = rows.take(slice(subset_size)).native
    reversed_rows = rows.take(np.arange(len(rows))[::-1]).native
    try:
        subset_outputs = member.predict_rows(subset)
        all_outputs = member.predict_rows(reversed_rows)[::-1]
        spliced_outputs = np.concatenate([subset_outputs, all_outputs[len(subset_outputs) :]])
        if are_outputs_close(all_outputs, spliced_outputs):
            return
        # Rounding in later steps can vary with the batch, and move a row across a split threshold.
        if not has_custom_code(member.model):
            last_custom_index = max(i for i, x in enumerate(member.steps) if has_custom_code(x))
            steps = member.steps[: last_custom_index + 1]
            encoded_subset = as_table(apply_steps(steps, subset))
            encoded_reversed = as_table(apply_steps(steps, reversed_rows))
            subset_indices = len(rows) - 1 - np.arange(len(encoded_subset))
            if are_tables_close(encoded_subset, encoded_reversed.take(subset_indices)):
                return
    except Exception as error:
        raise ValueError(
            f"{_BATCH_DEPENDENCE_MESSAGE} On another batch it raised: {error!r}"
        ) from error
    raise ValueError(_BATCH_DEPENDENCE_MESSAGE)


class IndexUsage(StrEnum):
    """How a model uses a pandas frame's index. The values are stored in pickles."""

    NOTHING = "nothing"
    LABELS = "labels"
    POSITIONS = "positions"  # it needs a RangeIndex, as `pandas.concat` with a new frame does


def detect_index_usage(member: Member, rows: Table) -> IndexUsage:
    """Raise if a member's outputs depend on the batch. Return how it uses the index."""
    if not isinstance(rows, PandasTable):
        _check_batches(member, rows)
        return IndexUsage.NOTHING
    (renumbered,) = with_index([member], label=None)
    try:
        outputs = _check_batches(member, rows)
    except Exception:
        _check_batches(renumbered, rows)
        return IndexUsage.POSITIONS
    with suppress(Exception):
        if are_outputs_close(outputs, renumbered.predict_rows(rows.native[::-1])[::-1]):
            return IndexUsage.NOTHING
    try:
        _check_batches(with_index([member], rows.index[:1])[0], rows)
    except Exception as error:
        raise ValueError(
            "A step of estimator reads the index of X, but fails when labels repeat, as they do "
            f"among the masked rows of one row. It raised {error!r}. Pass the values that it reads "
            "from the index as a column."
        ) from error
    return IndexUsage.LABELS


def _check_batches(member: Member, rows: Table) -> NDArray[Any]:
    """Check that `rows` are predicted independently, and return their outputs."""
    outputs = member.predict_rows(rows.native)
    for subset_size in (2, len(rows) // 2 + 1):
        check_rows_are_independent(member, rows, subset_size)
    return outputs


@dataclass(frozen=True, eq=False)
class _SetIndex:
    """A step that replaces the index of a frame."""

    label: Any  # a pandas index of one entry, or None for a RangeIndex

    def transform(self, X: Any) -> Any:
        return X.set_axis(range(len(X)) if self.label is None else self.label.repeat(len(X)))


def with_index(members: Sequence[Member], label: Any) -> list[Member]:
    """Return members that give every row the index `label`, or for None, a RangeIndex."""
    index_step = _SetIndex(label)
    indexed_members = []
    for member in members:
        other_steps = [step for step in member.steps if not isinstance(step, _SetIndex)]
        indexed_members.append(replace(member, steps=(index_step, *other_steps)))
    return indexed_members
