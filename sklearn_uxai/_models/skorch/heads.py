"""Selects one *head* of a module that returns a dict, a list or a tuple of tensors."""

import sys
from collections.abc import Mapping
from numbers import Integral
from typing import Any


def _list_head_keys(outputs: Any) -> list[Any]:
    """Return the key of each head: a dict's keys, a named tuple's fields, or else positions."""
    if isinstance(outputs, Mapping):
        return list(outputs)
    return list(getattr(outputs, "_fields", range(len(outputs))))


def get_head(outputs: Any, position: int) -> Any:
    """Return the head at `position`."""
    return list(outputs.values() if isinstance(outputs, Mapping) else outputs)[position]


def get_default_head(outputs: Any) -> Any:
    """Return a module's only output, or as skorch does, the first of a tuple."""
    if isinstance(outputs, tuple):
        return outputs[0]
    if isinstance(outputs, Mapping | list):
        raise ValueError(
            f"The module returns a {type(outputs).__name__} of the outputs "
            f"{_list_head_keys(outputs)}, and none is selected. Pass the module itself as "
            "estimator (for a skorch net, its module_), with target set to one of those."
        )
    return outputs


def resolve_head(outputs: Any, n_rows: int, target: Any) -> tuple[int | None, Any]:
    """Split `target` into a head's position and the target among that head's columns.

    The position is None if `target` concerns the columns of the default head.
    """
    if not isinstance(outputs, Mapping | list | tuple):
        return None, target
    is_tuple_index = isinstance(outputs, tuple) and isinstance(target, Integral)
    if is_tuple_index and (_count_columns(outputs[0], n_rows) or 0) > 1:
        return None, target  # as in skorch, such a tuple is a prediction followed by extras

    keys = _list_head_keys(outputs)
    is_pair = isinstance(target, tuple) and len(target) == 2 and target not in keys
    key, column = target if is_pair else (target, None)
    if isinstance(key, str | Integral | tuple) and key in keys:
        position = keys.index(key)
    elif isinstance(key, Integral) and 0 <= int(key) < len(keys):
        position = int(key)
    else:
        raise ValueError(
            f"target must be one of the module's outputs {keys}, or a pair of an output and one of "
            f"its columns, but is {target!r}."
        )
    head = get_head(outputs, position)
    n_columns = _count_columns(head, n_rows)
    if n_columns is None:
        raise ValueError(
            f"target={target!r} must select a tensor with one entry for each row, but for "
            f"{n_rows} rows that output is {getattr(head, 'shape', type(head).__name__)}."
        )
    if column is not None and not (isinstance(column, Integral) and 0 <= int(column) < n_columns):
        raise ValueError(
            f"The output {key!r} has the columns 0 to {n_columns - 1}, but target={target!r}."
        )
    return position, column if n_columns > 1 else None


def _count_columns(head: Any, n_rows: int) -> int | None:
    """Return the number of outputs for each row, or None unless `head` is a tensor of rows."""
    if not sys.modules["torch"].is_tensor(head) or head.shape[:1] != (n_rows,):
        return None
    return int(head[0].numel())
