"""Converts the values of a result to the types of strict JSON."""

import math
from datetime import date
from typing import Any

import numpy as np


def to_json_value(value: Any) -> Any:
    """Return nested dicts and lists of scalars, with None for NaN and text for other types."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(to_json_value, value))
    return value.isoformat() if isinstance(value, date) else str(value)


def transpose_columns(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one dict for each entry of the equally long arrays in `columns`."""
    rows = zip(*(array.tolist() for array in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
