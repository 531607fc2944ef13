"""Joins a mapping of named arrays, which are the inputs of a network, into one table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# From this magnitude on, the float32 rows that a network receives cannot represent every integer.
_MAX_EXACT_INTEGER = 2**24


class NamedInput(NamedTuple):
    """One array of the mapping. `shape` is that of a row, and `dtype` is a NumPy dtype's name."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def n_columns(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return np.dtype(self.dtype).kind == "f"

    @property
    def column_names(self) -> list[str]:
        """The name, followed by the index of each entry within a row if there are several."""
        if self.n_columns == 1:
            return [self.name]
        return [f"{self.name}{list(index)}" for index in np.ndindex(self.shape)]


def _as_array(X: Mapping[str, Any], key: str, name: str) -> NDArray[Any]:
    values = X[key]
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name}[{key!r}] must be a numeric array with one entry for each row, but has dtype "
            f"{array.dtype} and shape {array.shape}."
        )
    return array


def describe_inputs(X: Mapping[str, Any]) -> tuple[NamedInput, ...]:
    """Return the inputs in the training rows, in the order of their columns."""
    keys = list(X.keys())
    if not keys or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"X must map the names of inputs to arrays, but has the keys {keys}.")
    arrays = {key: _as_array(X, key, "X") for key in keys}
    return tuple(NamedInput(key, x.shape[1:], x.dtype.name) for key, x in arrays.items())


def join_inputs(inputs: tuple[NamedInput, ...], X: Any, name: str) -> NDArray[np.floating]:
    """Return the argument `name` as a (row, column) array, or raise unless it has `inputs`."""
    expected_keys = [named_input.name for named_input in inputs]
    if not isinstance(X, Mapping) or set(X.keys()) != set(expected_keys):
        actual = f"has {list(X.keys())}" if isinstance(X, Mapping) else f"is a {type(X).__name__}"
        raise ValueError(f"{name} must be a dict with the keys {expected_keys}, but {actual}.")
    arrays = [_as_array(X, key, name) for key in expected_keys]
    n_rows = len(arrays[0])
    for named_input, array in zip(inputs, arrays, strict=True):
        argument = f"{name}[{named_input.name!r}]"
        if array.shape != (n_rows, *named_input.shape):
            raise ValueError(
                f"{argument} must have the shape {(n_rows, *named_input.shape)}, but has the shape "
                f"{array.shape}."
            )
        if not named_input.is_float:
            values = array.astype(np.float64)
            is_valid = (values == np.rint(values)) & (np.abs(values) <= _MAX_EXACT_INTEGER)
            if not is_valid.all():
                raise ValueError(
                    f"{argument} must hold integers of magnitude at most {_MAX_EXACT_INTEGER:,}, "
                    f"since its dtype in fit is {named_input.dtype}, but holds "
                    f"{array[~is_valid][0]}."
                )
    pairs = zip(inputs, arrays, strict=True)
    return np.hstack([x.reshape(n_rows, spec.n_columns) for spec, x in pairs], dtype=np.float64)


def split_columns(inputs: tuple[NamedInput, ...], rows: Any) -> list[Any]:
    """Return each input's columns of an array or a tensor, in that input's shape."""
    ends = np.cumsum([named_input.n_columns for named_input in inputs]).tolist()
    return [
        rows[:, end - named_input.n_columns : end].reshape(len(rows), *named_input.shape)
        for named_input, end in zip(inputs, ends, strict=True)
    ]


def split_inputs(inputs: tuple[NamedInput, ...], rows: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Reverse `join_inputs`."""
    pairs = zip(inputs, split_columns(inputs, rows), strict=True)
    return {named_input.name: block.astype(named_input.dtype) for named_input, block in pairs}
