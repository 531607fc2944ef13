"""Serializes pandas and other frames as plain arrays and strings.

The stored data then depends on no library's internal classes.
"""

import datetime
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._persistence.migrations import upgrade_index
from sklearn_uxai._runtime.extras import import_extra

# More categories than this are assumed to identify rows, and not to be an ordinal scale or a
# vocabulary, so the unused ones are not stored.
MAX_SCALE_LEVELS = 50


def trim_index(index: Any) -> Any:
    """Drop the labels of other rows, which a selection from a pandas index still holds."""
    pandas = nw.dependencies.get_pandas()
    if isinstance(index, np.ndarray):
        return index
    if isinstance(index, pandas.MultiIndex):
        index = index.remove_unused_levels()
        return index.set_levels([trim_index(level) for level in index.levels])
    if isinstance(index, pandas.CategoricalIndex):
        is_ordinal_scale = index.ordered and len(index.categories) <= MAX_SCALE_LEVELS
        return index if is_ordinal_scale else index.remove_unused_categories()
    if isinstance(index.dtype, pandas.ArrowDtype):
        values = pandas.arrays.ArrowExtensionArray(
            _copy_arrow_values(index.array.__arrow_array__())
        )
        return pandas.Index(values, name=index.name)
    return index


def _copy_arrow_values(chunked_array: Any) -> Any:
    """Return an Arrow array in new buffers. A slice shares its parent's, with all their rows."""
    arrow = import_module("pyarrow")
    if arrow.types.is_dictionary(chunked_array.type):
        array = chunked_array.combine_chunks()
        used_codes = np.unique(array.indices.drop_null())
        codes = import_module("pyarrow.compute").index_in(array.indices, arrow.array(used_codes))
        return arrow.DictionaryArray.from_arrays(
            codes.cast(array.indices.type),
            array.dictionary.take(used_codes),
            ordered=array.type.ordered,
        )
    # A copy of a view, or of a nested dictionary, would still hold the shared labels.
    if re.search("view|dictionary", str(chunked_array.type)):
        return arrow.array(chunked_array.to_pylist(), chunked_array.type)
    return arrow.concat_arrays([arrow.array([], chunked_array.type), *chunked_array.chunks])


def trim_categories(frame: Any, columns: Iterable[int]) -> Any:
    """Drop the unused categories of `columns` of a frame. Return any other object unchanged."""
    if nw.dependencies.is_pandas_dataframe(frame):
        frame = frame.copy(deep=False)
        for j in columns:
            if frame.iloc[:, j].dtype == "category":
                frame.isetitem(j, frame.iloc[:, j].cat.remove_unused_categories())
    elif nw.dependencies.is_polars_dataframe(frame):
        polars = nw.dependencies.get_polars()
        for series in (frame[:, int(j)] for j in columns):
            if series.dtype == polars.Enum:
                levels = series.drop_nulls().unique().sort().cast(polars.String)
                frame = frame.with_columns(series.cast(polars.String).cast(polars.Enum(levels)))
    return frame


def _pack_zone(zone: Any) -> dict[str, Any]:
    """Serialize a time zone by a name that pandas accepts, or else by its offset."""
    offset = zone.utcoffset(None)
    if match := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", repr(zone)):
        return {"zone": f"dateutil/{match[1]}", "offset": None}
    if offset is None or hasattr(zone, "key"):
        return {"zone": str(zone), "offset": None}
    name = zone.tzname(None)
    has_default_name = name == datetime.timezone(offset).tzname(None)
    return {
        "zone": None if has_default_name else name,
        "offset": offset.total_seconds(),
        "is_dateutil": type(zone).__name__ == "tzoffset",
    }


def _unpack_zone(name: str | None, offset: float | None, is_dateutil: bool) -> Any:
    if offset is None:
        return name
    if is_dateutil:
        return import_module("dateutil.tz").tzoffset(name, offset)
    utc_offset = datetime.timedelta(seconds=offset)
    return datetime.timezone(utc_offset, name) if name else datetime.timezone(utc_offset)


def _pack_arrow_index(index: Any) -> NDArray[np.uint8]:
    arrow = import_module("pyarrow")
    sink = BytesIO()
    table = arrow.table({"values": trim_index(index).array})
    with arrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def pack_index(index: Any) -> dict[str, Any]:
    """Serialize a pandas index of any type."""
    pandas = nw.dependencies.get_pandas()
    dtype = index.dtype
    packed: dict[str, Any]
    if isinstance(index, pandas.MultiIndex):
        packed = {
            "kind": "levels",
            "levels": list(map(pack_index, index.levels)),
            "codes": np.array(index.codes),
        }
    elif isinstance(index, pandas.RangeIndex):
        packed = {"kind": "range", "bounds": [index.start, index.stop, index.step]}
    elif isinstance(dtype, pandas.CategoricalDtype):
        packed = {
            "kind": "categories",
            "levels": pack_index(dtype.categories),
            "codes": np.array(index.codes),
            "ordered": bool(dtype.ordered),
        }
    elif isinstance(dtype, pandas.IntervalDtype):
        ends = [pack_index(index.left), pack_index(index.right)]
        packed = {"kind": "intervals", "ends": ends, "closed": index.closed}
    elif isinstance(dtype, pandas.PeriodDtype):
        packed = {"kind": "periods", "values": np.array(index.asi8), "dtype": str(dtype)}
    elif isinstance(dtype, pandas.DatetimeTZDtype):
        utc_times = index.tz_convert(None).to_numpy()
        packed = {"kind": "zoned", "values": utc_times} | _pack_zone(dtype.tz)
    elif isinstance(dtype, pandas.ArrowDtype):
        packed = {"kind": "arrow", "ipc": _pack_arrow_index(index)}
    else:
        values = (
            index.to_numpy()
            if isinstance(dtype, np.dtype)
            else index.to_numpy(object, na_value=None)
        )
        packed = {"kind": "values", "values": values, "dtype": str(dtype)}
        if packed["dtype"] == "string" and dtype.storage == "python":
            packed["dtype"] = "string[python]"
    has_frequency = dtype.kind in "mM" and getattr(index, "freq", None) is not None
    return packed | {
        "names": list(index.names),
        "frequency": index.freqstr if has_frequency else None,
    }


def unpack_index(packed: dict[str, Any]) -> Any:
    """Reverse `pack_index`."""
    pandas = import_extra("pandas", "plot")
    packed = upgrade_index(packed)
    match packed["kind"]:
        case "levels":
            index = pandas.MultiIndex(
                list(map(unpack_index, packed["levels"])), list(packed["codes"])
            )
        case "range":
            index = pandas.RangeIndex(*packed["bounds"])
        case "categories":
            levels = unpack_index(packed["levels"])
            index = pandas.Index(
                pandas.Categorical.from_codes(packed["codes"], levels, packed["ordered"])
            )
        case "intervals":
            index = pandas.IntervalIndex.from_arrays(
                *map(unpack_index, packed["ends"]), packed["closed"]
            )
        case "periods":
            frequency = packed["dtype"].removeprefix("period[").removesuffix("]")
            index = pandas.PeriodIndex.from_ordinals(packed["values"], freq=frequency)
        case "zoned":
            zone = _unpack_zone(packed["zone"], packed["offset"], packed.get("is_dateutil", False))
            index = pandas.DatetimeIndex(packed["values"], tz="UTC").tz_convert(zone)
        case "arrow":
            table = import_module("pyarrow").ipc.open_stream(packed["ipc"].tobytes()).read_all()
            index = pandas.Index(pandas.arrays.ArrowExtensionArray(table["values"]))
        case _:
            index = pandas.Index(packed["values"], dtype=packed["dtype"], tupleize_cols=False)
    if packed["frequency"]:
        with suppress(ValueError):  # a custom calendar's name does not define its frequency
            index.freq = packed["frequency"]
    return index.set_names(packed["names"])


def pack_frame(value: Any) -> Any:
    """Serialize a pandas or polars frame. Copy an Arrow table, and return others unchanged."""
    if nw.dependencies.is_polars_dataframe(value):
        return {
            "packed_frame": "polars",
            "ipc": np.frombuffer(value.write_ipc(None).getvalue(), np.uint8),
        }
    if nw.dependencies.is_pyarrow_table(value):  # a pickled slice would hold the whole buffers
        return type(value).from_arrays(
            list(map(_copy_arrow_values, value.columns)), schema=value.schema
        )
    if not nw.dependencies.is_pandas_dataframe(value):
        return value
    value = value.set_axis(trim_index(value.index))
    try:
        packed = {
            "packed_frame": "pandas",
            "axes": [pack_index(axis) for axis in value.axes],
            "columns": [_pack_column(series) for _, series in value.items()],
        }
        is_lossless = _are_frames_equal(unpack_frame(packed), value)
    except (TypeError, ValueError, NotImplementedError):  # a dtype that its name cannot rebuild
        is_lossless = False
    return packed if is_lossless else value


def _pack_column(series: Any) -> dict[str, Any]:
    if series.dtype == np.float16:  # which no pandas index can hold
        return {"kind": "array", "values": series.to_numpy()}
    return pack_index(nw.dependencies.get_pandas().Index(series, dtype=series.dtype))


def _unpack_column(packed: dict[str, Any]) -> Any:
    values = packed["values"] if packed["kind"] == "array" else unpack_index(packed)
    return import_module("pandas").Series(values, dtype=values.dtype)


def _are_frames_equal(left: Any, right: Any) -> bool:
    """Compare dtypes and values. `equals` also compares an Arrow dictionary's unused labels."""
    if left.equals(right):
        return True
    return left.dtypes.equals(right.dtypes) and left.astype(object).equals(right.astype(object))


def unpack_frame(value: Any) -> Any:
    """Reverse `pack_frame`."""
    if not isinstance(value, dict) or "packed_frame" not in value:
        return value
    library = import_module("polars" if value["packed_frame"] == "polars" else "pandas")
    if value["packed_frame"] == "polars":
        return library.read_ipc(BytesIO(value["ipc"].tobytes()))
    frame = library.DataFrame(dict(enumerate(map(_unpack_column, value["columns"]))))
    frame.index, frame.columns = map(unpack_index, value["axes"])
    return frame
