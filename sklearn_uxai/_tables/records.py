"""Reads one record, a mapping from column names to values, as a row of the training table."""

import math
import reprlib
from collections.abc import Collection, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from sklearn_uxai._tables.base import Table, replace_missing_markers
from sklearn_uxai._tables.profile import ColumnProfile

# The kinds of entries, named as in error messages. `bool` comes first, since it is a `Real` too.
_KINDS: dict[str, Any] = {
    "a boolean": bool | np.bool_,
    "a duration": timedelta | np.timedelta64,
    "a number": Real | Decimal,
    "a string": str,
    "a time": date | np.datetime64,
}


def _get_kind(value: Any) -> str:
    kinds = (kind for kind, types in _KINDS.items() if isinstance(value, types))
    return next(kinds, f"a {type(value).__name__}")


class RecordReader:
    """Checks records against the training columns, and gives them the training dtypes."""

    def __init__(
        self,
        training_rows: Table,
        keys: list[Any],
        profile: ColumnProfile,
        ignored_columns: Collection[int],
    ) -> None:
        self._training_rows = training_rows.take(slice(1))
        self._keys = keys
        self._profile = profile
        self._ignored_columns = set(ignored_columns)
        self._column_kinds = list(map(self._find_kinds, range(len(keys))))

    def _find_kinds(self, column_index: int) -> set[str]:
        """Return the kinds of a column's training values. There are none if all were missing."""
        if column_index in self._profile.levels:
            return set(map(_get_kind, self._profile.levels[column_index]))
        if np.isnan(self._profile.low[column_index]):
            return set()
        dtype = self._training_rows.get_column(column_index).dtype
        return {_get_kind(np.zeros((), dtype)[()])}

    def read_record(self, record: Any) -> Table:
        """Return `record` as a table of one row, or raise an error that names the invalid key."""
        if not (isinstance(record, Mapping) or getattr(record, "ndim", 0) == 1) or not hasattr(
            record, "items"
        ):
            raise TypeError(
                "record must be a mapping or a pandas Series from column names to values, got "
                f"{type(record).__name__}."
            )
        values = dict(record.items())
        self._check_keys(values)
        entries = replace_missing_markers(np.fromiter(map(values.get, self._keys), object))
        return self._training_rows.build_row(
            [self._convert_entry(j, entry) for j, entry in enumerate(entries)]
        )

    def _check_keys(self, values: dict[Any, Any]) -> None:
        if values.keys() == set(self._keys):
            return
        invalid_keys = {
            "lacks the keys": [key for key in self._keys if key not in values],
            "has the unknown keys": [key for key in values if key not in self._keys],
        }
        problems = [f"{problem} {keys}" for problem, keys in invalid_keys.items() if keys]
        raise ValueError(
            f"record {' and '.join(problems)}. It needs one key for each column in fit, with None "
            "for a missing value."
        )

    def _convert_entry(self, column_index: int, entry: Any) -> Any:
        """Return a checked entry. JSON has no times, so those may be ISO 8601 strings."""
        kinds = self._column_kinds[column_index]
        if entry is None or column_index in self._ignored_columns:
            return entry
        key = self._keys[column_index]
        kind = _get_kind(entry)
        try:
            if kind == "a string" and kinds == {"a time"}:
                return datetime.fromisoformat(entry)
            if kind == "a number" and not math.isfinite(entry):
                raise ValueError("it is not finite")
        except (OverflowError, ValueError) as error:
            raise ValueError(
                f"record[{key!r}]={reprlib.repr(entry)} is invalid: {error}."
            ) from None
        if kinds and kind not in kinds:
            raise TypeError(
                f"record[{key!r}] must be {' or '.join(sorted(kinds))}, as in fit, or None, but is "
                f"{kind}: {reprlib.repr(entry)}."
            )
        return float(entry) if isinstance(entry, Decimal) else entry

    def find_novel_keys(self, row: Table) -> list[Any]:
        """Return the keys whose values in `row` are unlike any in training."""
        is_known = self._profile.mark_known_codes(self._profile.encode_table(row))[0]
        return [key for key, known in zip(self._keys, is_known, strict=True) if not known]
