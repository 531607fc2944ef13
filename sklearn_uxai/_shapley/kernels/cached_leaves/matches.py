"""Scores the masks of explained rows against the background's classes at a leaf.

Only a few of a leaf's classes are compatible with a row's mask, and their number is unpredictable.
A loop for each mask would spend most of its time on mispredicted branches. So vector comparisons
first collect the *matches* of many masks, and one loop without branches then scores them all.
"""

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import subroutine
from sklearn_uxai._compiled.vectors import (
    compare_disjoint,
    count_bits,
    create_low_mask,
    find_lowest_bit,
    load_lanes8,
    load_lanes32,
    store_lanes,
)
from sklearn_uxai._shapley.kernels.cached_leaves.classes import (
    MASKS_PER_VECTOR,
    MAX_SLOTS,
    LeafClasses,
)
from sklearn_uxai._shapley.kernels.masks import compute_mask_weights
from sklearn_uxai._typing import Floats

# Callers score their matches once they have this many, which fit in the first-level cache.
MATCHES_PER_PASS = 256
# Row i holds the 8 bits of i. A multiplication by it is faster than `fill_lanes8`.
BIT_LANES = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(np.float64)
_MASK_WEIGHTS = compute_mask_weights(MAX_SLOTS)
# One row mask, and those among `MASKS_PER_VECTOR` consecutive classes that are compatible with it.
_MATCH_DTYPE = np.dtype(
    [
        ("class_bits", np.uint32),
        ("first_class", np.uint32),
        ("row_mask", np.uint32),
        ("entry", np.uint32),  # the index at which the values accumulate
        ("leaf_value", np.float64),
    ],
    align=True,
)

Matches = NDArray[np.void]


def allocate_matches(classes: LeafClasses) -> Matches:
    """Return a buffer for `MATCHES_PER_PASS` matches, and for those of one more mask."""
    max_mask_matches = classes.max_leaf_classes // MASKS_PER_VECTOR + 1
    return np.empty(MATCHES_PER_PASS + max_mask_matches, _MATCH_DTYPE)


@subroutine
def append_matches(
    classes: LeafClasses,
    leaf: int,
    leaf_value: float,
    row_mask: int,
    entry: int,
    matches: Matches,
    match_count: int,
) -> int:
    """Append the classes of `leaf` that are compatible with `row_mask`, and return the count."""
    start = np.intp(classes.offsets[leaf])
    stop = np.intp(classes.offsets[leaf + np.uintp(1)])
    while start < stop:
        class_bits = compare_disjoint(load_lanes32(classes.masks, start), row_mask)
        class_bits &= create_low_mask(stop - start)
        # To avoid a branch, an empty or zero match is written too, and the next one overwrites it.
        match = matches[match_count]
        match.class_bits = class_bits
        match.first_class = start
        match.row_mask = row_mask
        match.entry = entry
        match.leaf_value = leaf_value
        match_count += np.uintp((class_bits != 0) & (leaf_value != 0))  # type: ignore[assignment]
        start += MASKS_PER_VECTOR
    return match_count


@subroutine
def score_matches(
    classes: LeafClasses, matches: Matches, match_count: int, has_two_chunks: bool, sums: Floats
) -> None:
    """Add the values of each matched class to the (chunk, entry, 8) `sums`."""
    match_index = np.uintp(0)
    while match_index < match_count:
        match = matches[match_index]
        class_bits = np.intp(match.class_bits)
        class_index = np.uintp(match.first_class) + find_lowest_bit(class_bits)
        class_bits &= class_bits - 1
        match.class_bits = class_bits
        match_index += np.uintp(class_bits == 0)

        mask = np.intp(classes.masks[class_index])
        row_mask = np.intp(match.row_mask)
        p = np.uintp(count_bits(mask))
        q = np.uintp(count_bits(row_mask))
        value = classes.weights[class_index] * match.leaf_value
        increment = value * _MASK_WEIGHTS[q, p]
        decrement = value * _MASK_WEIGHTS[p, q]
        offset = 8 * np.intp(match.entry)
        _add_chunk(mask & 255, increment, row_mask & 255, decrement, sums[0], offset)
        if has_two_chunks:
            _add_chunk(mask >> 8, increment, row_mask >> 8, decrement, sums[1], offset)


@subroutine
def _add_chunk(
    class_byte: int, increment: float, row_byte: int, decrement: float, sums: Floats, offset: int
) -> None:
    """Add `increment` to the slots in `class_byte`, and `-decrement` to those in `row_byte`."""
    lanes = load_lanes8(BIT_LANES, 8 * class_byte) * increment
    lanes = lanes - load_lanes8(BIT_LANES, 8 * row_byte) * decrement
    store_lanes(sums, offset, load_lanes8(sums, offset) + lanes)
