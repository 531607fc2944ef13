"""Hashes rows, to find those that are identical in all columns or in a range of them."""

from collections.abc import Collection
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from sklearn_uxai._tables.arrays import SparseTable
from sklearn_uxai._tables.base import Table, as_floats, compute_keys, factorize_labels
from sklearn_uxai._typing import Floats, Indices

Hashes = NDArray[np.uint64]

# One bit pattern for all missing values, since NaN has many.
_MISSING_BITS = np.float32(np.nan).view(np.uint32)
# 2**64 divided by the golden ratio, whose multiples give each column a very different offset.
_COLUMN_MULTIPLIER = 0x9E3779B97F4A7C15
# The multipliers of MurmurHash3's 64-bit finalizer, which make each bit depend on all others.
_MIXING_MULTIPLIERS = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)
# 2**32 divided by the golden ratio, by which similar values get very different 32-bit hashes.
_VALUE_MULTIPLIER = np.uint32(0x9E3779B1)
# Saved results hold checksums, so a hash keeps too few bits to determine its value.
_VALUE_HASH_BITS = 16
_VALUE_HASH_COUNT = 2**_VALUE_HASH_BITS
# Keeps the temporary arrays of a checksum in the CPU cache.
_ENTRIES_PER_CHUNK = 2**16


def hash_entries(entries: NDArray[Any], column_indices: Hashes | np.uint64) -> Hashes:
    """Hash `entries` with their `column_indices`, so that a row's sum identifies the row."""
    offsets = np.multiply(column_indices + 1, _COLUMN_MULTIPLIER, dtype="u8")
    bits = compute_keys(entries).view(np.uint64) + offsets
    for multiplier in _MIXING_MULTIPLIERS:
        bits = (bits ^ bits >> np.uint64(32)) * np.uint64(multiplier)
    return bits ^ bits >> np.uint64(32)


def compute_row_hashes(table: Table, n_segments: int = 1) -> Hashes:
    """Return a hash of each row in each of `n_segments` ranges of columns, as (segment, row).

    Hashes are equal where rows are identical in a segment. Collisions are negligibly rare.
    """
    hashes = np.zeros((n_segments, len(table)), np.uint64)
    n_columns = table.shape[1]
    if isinstance(table, SparseTable):
        entries = table.native.tocoo()
        columns = entries.col.astype(np.intp)
        entry_hashes = hash_entries(entries.data, columns.astype(np.uint64))
        np.add.at(hashes, (columns * n_segments // n_columns, entries.row), entry_hashes)
        return hashes
    for j in range(n_columns):
        hashes[j * n_segments // n_columns] += hash_entries(table.get_entries(j), np.uint64(j))
    return hashes


def compute_value_hashes(table: Table, skipped_columns: Collection[int] = ()) -> Hashes:
    """Return a hash of each row's values that is the same in any table, container or process.

    Numbers are hashed at float32 precision, so that a row is recognized after a cast.
    """
    n_columns = table.shape[1]
    multipliers = hash_entries(np.arange(n_columns), np.uint64(0)) | np.uint64(1)
    multipliers[list(skipped_columns)] = 0
    if isinstance(table, SparseTable):
        entries = table.native.tocoo()
        hashes = np.zeros(len(table), np.uint64)
        np.add.at(hashes, entries.row, _to_value_bits(entries.data) * multipliers[entries.col])
        return hashes
    if (numbers := table.to_floats()) is not None:
        return np.einsum("ij,j->i", _to_value_bits(numbers), multipliers)
    columns = np.flatnonzero(multipliers).tolist()
    terms = (_to_value_bits(table.get_column(j)) * multipliers[j] for j in columns)
    return sum(terms, np.zeros(len(table), np.uint64))


def compute_column_checksums(table: Table, weights: Floats) -> Floats:
    """Return each column's weighted mean of a hash of its values, between 0 and 1.

    It is the same for the same distribution of values, in any row order or container.
    """
    if isinstance(table, SparseTable):
        entries = table.native.tocoo()
        terms = weights[entries.row] * _hash_values(entries.data)
        return np.bincount(entries.col, terms, table.shape[1]) / _VALUE_HASH_COUNT
    if (numbers := table.to_floats()) is None:
        columns = map(table.get_column, range(table.shape[1]))
        sums = [weights @ _hash_values(column) for column in columns]
        return np.array(sums) / _VALUE_HASH_COUNT
    chunks = gen_batches(len(table), _ENTRIES_PER_CHUNK // table.shape[1] + 1)
    sums = [weights[x] @ _hash_values(numbers[x]) for x in chunks]
    return np.sum(sums, axis=0) / _VALUE_HASH_COUNT


def _hash_values(values: NDArray[Any]) -> NDArray[np.uint32]:
    return _to_value_bits(values) * _VALUE_MULTIPLIER >> np.uint32(32 - _VALUE_HASH_BITS)


def _to_value_bits(values: NDArray[Any]) -> NDArray[np.uint32]:
    """Return 32 bits for each number, time or label. Zero gives zero, as sparse rows need."""
    if values.dtype == object:
        codes, labels = factorize_labels(values)
        checksums = [crc32(str(label).encode(errors="replace")) for label in labels]
        bits = np.array([*checksums, _MISSING_BITS], np.uint32)
        return bits[np.nan_to_num(codes, nan=-1).astype(np.intp)]
    with np.errstate(over="ignore"):
        rounded = as_floats(values).astype(np.float32) + np.float32(0)  # -0.0 becomes 0.0
    return np.where(np.isnan(rounded), _MISSING_BITS, rounded.view(np.uint32))


def label_duplicate_sets(labels: NDArray[Any]) -> tuple[Indices, Indices]:
    """Return each label's set index, in order of appearance, and each set's first row."""
    sorted_labels = np.sort(labels)
    if (sorted_labels[1:] > sorted_labels[:-1]).all():  # far faster than the indirect sorts below
        return np.arange(len(labels)), np.arange(len(labels))
    _, first_rows, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[inverse], np.sort(first_rows)
