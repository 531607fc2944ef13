"""The file format of results: a NumPy `.npz` archive with a JSON header, and no pickle.

The header holds the format's version, the result's class, and its fields. A value whose type
JSON lacks is an object with one key, which names the type; arrays are stored by name.
"""

import datetime
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields
from decimal import Decimal
from typing import Any
from uuid import UUID

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sklearn_uxai._persistence.atomic_write import open_atomically
from sklearn_uxai._persistence.frames import (
    pack_frame,
    pack_index,
    trim_index,
    unpack_frame,
    unpack_index,
)
from sklearn_uxai._persistence.migrations import upgrade_result
from sklearn_uxai._runtime.extras import import_extra
from sklearn_uxai._statistics.resampling import ResamplingDesign

# Distinguishes a result's header from that of any other archive.
FORMAT = "sklearn_uxai"
# Increment it, and extend `upgrade_result`, when the fields of a result change.
VERSION = 4

# The parsers of the types that are stored as `str`. A datetime is also a date, so it comes first.
_TEXT_PARSERS: dict[type, Callable[[str], object]] = {
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    Decimal: Decimal,
    UUID: UUID,
}

# The stored keys of `ResamplingDesign` that differ from the names of its fields.
_DESIGN_KEYS = {
    "max_inference_scope": "widest",
    "pair_fraction": "pair_share",
    "unit_type": "units",
    "deployed_distance_ratio": "own_ratio",
}


def serialize_design(design: ResamplingDesign) -> dict[str, Any]:
    """Return a resampling design under the keys that files and pickles store."""
    names = (field.name for field in fields(design))
    return {_DESIGN_KEYS.get(name, name): getattr(design, name) for name in names}


def deserialize_design(stored_fields: dict[str, Any]) -> ResamplingDesign:
    """Reverse `serialize_design`."""
    names = {key: name for name, key in _DESIGN_KEYS.items()}
    return ResamplingDesign(**{names.get(key, key): value for key, value in stored_fields.items()})


def write_result(path: str | os.PathLike[str], class_name: str, values: dict[str, Any]) -> None:
    """Store a result's fields."""
    arrays: dict[str, Any] = {}
    encoded_fields = {name: _encode_value(value, arrays) for name, value in values.items()}
    header = json.dumps(
        {"format": FORMAT, "version": VERSION, "class": class_name, "fields": encoded_fields}
    )
    with open_atomically(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def read_result(path: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    """Return the class name and the fields of a stored result."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                # NumPy reads no further than an array's header says, and so may miss the checksum.
                if corrupt_entry := zipfile.ZipFile(file).testzip():
                    raise ValueError(f"{corrupt_entry} fails its checksum")
                header = json.loads(arrays["header"].tobytes())
                if header["format"] == FORMAT and header["version"] <= VERSION:
                    class_name = header["class"]
                    encoded_fields = header["fields"].items()
                    values = {name: _decode_value(value, arrays) for name, value in encoded_fields}
                    if header["version"] != VERSION:
                        values = upgrade_result(class_name, values)
                    return class_name, values
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            raise ValueError(f"{path} is damaged, or is not a saved result ({error}).") from error
    raise ValueError(
        f"{path} has version {header['version']} of the format {header['format']!r}, and this "
        f"release reads {FORMAT!r} up to version {VERSION}. Upgrade sklearn_uxai."
    )


def _encode_value(value: Any, arrays: dict[str, Any]) -> Any:
    """Return the JSON form of `value`, and add the arrays that it references to `arrays`."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return {"scalar": _encode_value(np.asarray(value), arrays)}
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OT":
            return {"objects": _encode_value(_split_objects(value.astype(object)), arrays)}
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if isinstance(value, list | tuple):
        return {
            "list" if isinstance(value, list) else "tuple": [
                _encode_value(x, arrays) for x in value
            ]
        }
    if isinstance(value, dict):
        return {"dict": _encode_value(list(value.items()), arrays)}
    if isinstance(value, ResamplingDesign):
        return {"retraining": _encode_value(serialize_design(value), arrays)}
    if nw.dependencies.is_pandas_index(value):
        return {"index": _encode_value(pack_index(trim_index(value)), arrays)}
    if sparse.issparse(value):
        components = [
            sparse.isspmatrix(value),
            value.shape,
            value.data,
            value.indices,
            value.indptr,
        ]
        return {"sparse": _encode_value(components, arrays)}
    if nw.dependencies.is_into_dataframe(value):
        return {"frame": _encode_value(_pack_rows(value), arrays)}
    pandas = nw.dependencies.get_pandas()
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return {"missing": "NA" if value is pandas.NA else "NaT"}
    has_nanoseconds = getattr(value, "nanosecond", 0) > 0 or getattr(value, "nanoseconds", 0) > 0
    if has_nanoseconds or (pandas and isinstance(value, pandas.Interval | pandas.Period)):
        return {"only": _encode_value(pandas.Index([value]), arrays)}
    if isinstance(value, datetime.timedelta):
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    for value_type in _TEXT_PARSERS:
        if isinstance(value, value_type):
            return {value_type.__name__: str(value)}
    return str(value)  # a label or an entry of any other type is stored as text


def _pack_rows(frame: Any) -> dict[str, Any]:
    if not isinstance(packed := pack_frame(frame), dict):
        raise TypeError(
            "Only pandas and polars frames of standard dtypes can be saved without pickle, but the "
            f"result's rows are a {type(frame).__name__} that does not qualify. "
            "Convert the rows first, or pickle the result."
        )
    return packed


def _split_objects(array: NDArray[np.object_]) -> list[Any]:
    """Return `array` as codes, floats and levels. A code is a level's index, or -1 for a float."""
    values = array.ravel()
    is_float = np.fromiter((isinstance(x, float) for x in values), bool, len(values))
    codes = np.full(len(values), -1, np.int32)
    key_to_code: dict[Hashable, int] = {}
    levels: list[Any] = []
    for i in np.flatnonzero(~is_float):
        value = values[i]
        # The `repr` of an array may be truncated, so array-like entries are never merged.
        key = value if isinstance(value, str) else (repr(value), i if np.ndim(value) else 0)
        if key not in key_to_code:
            key_to_code[key] = len(levels)
            levels.append(value)
        codes[i] = key_to_code[key]
    return [codes.reshape(array.shape), values[is_float].astype(np.float64), levels]


def _decode_value(value: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """Reverse `_encode_value`."""
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "array":
            return arrays[content]
        case "list" | "tuple":
            items = [_decode_value(item, arrays) for item in content]
            return items if tag == "list" else tuple(items)
        case "timedelta":
            return datetime.timedelta(*content)
        case "bytes":
            return bytes.fromhex(content)
        case "missing":
            pandas = import_extra("pandas", "plot")
            return {"NA": pandas.NA, "NaT": pandas.NaT}[content]
        case "scalar":
            return _decode_value(content, arrays)[()]
        case "only":
            return _decode_value(content, arrays)[0]
        case "dict":
            return dict(_decode_value(content, arrays))
        case "retraining":
            return deserialize_design(_decode_value(content, arrays))
        case "sparse":
            is_matrix, shape, *components = _decode_value(content, arrays)
            return (sparse.csr_matrix if is_matrix else sparse.csr_array)(tuple(components), shape)
        case "frame":
            return unpack_frame(_decode_value(content, arrays))
        case "index":
            return unpack_index(_decode_value(content, arrays))
        case "objects":
            codes, floats, levels = _decode_value(content, arrays)
            objects = np.fromiter([*levels, None], object)[codes]
            objects[codes < 0] = floats
            return objects
    parsers = {value_type.__name__: parser for value_type, parser in _TEXT_PARSERS.items()}
    return parsers[tag](content)
