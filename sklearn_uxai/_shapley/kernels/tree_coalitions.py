"""The values of specified coalitions for a sum of trees, without building masked rows.

A masked row reaches a leaf if its coalition contains the background row's failure mask, and is
disjoint from the explained row's (see `tree_enumeration.py`). The quality metrics need a few such
values for each row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, as_contiguous, kernel
from sklearn_uxai._compiled.links import apply_link
from sklearn_uxai._compiled.vectors import (
    compare_disjoint,
    fill_lanes64,
    find_lowest_bit,
    load_lanes64,
    store_lanes,
)
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.trees import Edges, FlatTrees
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._shapley.kernels.tree_enumeration import (
    EXCLUDED_BIT,
    allocate_masks,
    write_failure_masks,
)
from sklearn_uxai._typing import Floats, Indices

# Failure masks are int32, and the players have the bits below `EXCLUDED_BIT`.
MAX_PLAYERS = 30
# The kernel tests every leaf for each coalition, so larger models predict masked rows instead.
MAX_LEAVES = 50_000
# Bounds the memory of the rows' masks, and the time between checks for Ctrl-C.
_ROWS_PER_TILE = 32
# One background row for each lane of `load_lanes64`.
_BACKGROUND_ROWS_PER_TILE = 64


class Coalitions(NamedTuple):
    """The coalitions to evaluate, sorted by row, with one entry for each in every array."""

    rows: Indices
    bitmasks: NDArray[np.int32]  # the players that are present
    targets: Indices
    values: Floats  # the output, to which the kernel adds


def add_coalition_values(
    trees: FlatTrees,
    edges: Edges,
    extracted: ExtractedModel[Representation],
    rows: Floats,
    background: Floats,
    weights: Floats,
    coalitions: Coalitions,
) -> None:
    """Add the weighted sum of each coalition's outputs over `background` to `coalitions.values`.

    `rows` and `background` are encoded, as (column, row).
    """
    row_buffer = allocate_masks(edges, _ROWS_PER_TILE)
    background_buffer = allocate_masks(edges, _BACKGROUND_ROWS_PER_TILE)
    workspace = allocate_aligned_zeros(_BACKGROUND_ROWS_PER_TILE * (extracted.n_margins + 1))
    for background_slice in gen_batches(len(weights), _BACKGROUND_ROWS_PER_TILE):
        write_failure_masks(trees, edges, background[:, background_slice], background_buffer)
        background_masks = as_contiguous(background_buffer.T)
        for start in range(coalitions.rows[0], coalitions.rows[-1] + 1, _ROWS_PER_TILE):
            raise_if_interrupted()
            stop = start + _ROWS_PER_TILE
            row_masks = write_failure_masks(trees, edges, rows[:, start:stop], row_buffer)
            coalition_slice = slice(*np.searchsorted(coalitions.rows, [start, stop]))
            tile_coalitions = Coalitions(
                rows=coalitions.rows[coalition_slice] - start,
                bitmasks=coalitions.bitmasks[coalition_slice],
                targets=coalitions.targets[coalition_slice],
                values=coalitions.values[coalition_slice],
            )
            _add_tile_values(
                edges,
                (extracted.link, extracted.curve),
                extracted.intercept,
                row_masks,
                background_masks,
                weights[background_slice],
                tile_coalitions,
                workspace,
            )


@kernel
def _add_tile_values(
    edges: Edges,
    link_and_curve: tuple[int, Floats],
    intercept: Floats,
    row_masks: NDArray[np.int32],
    background_masks: NDArray[np.int32],
    weights: Floats,
    coalitions: Coalitions,
    workspace: Floats,
) -> None:
    """Evaluate `coalitions` against up to 64 background rows, one in each SIMD lane.

    The (row, leaf) `row_masks` select the candidate leaves of a coalition. The (leaf, 64)
    `background_masks` then give the background rows that reach each candidate.
    """
    outputs = workspace[:64]
    margins = workspace[64:]
    for i, coalition in enumerate(coalitions.bitmasks):
        for margin_index in range(len(intercept)):
            store_lanes(margins, 64 * margin_index, fill_lanes64(-1, intercept[margin_index]))
        for start_leaf in range(0, row_masks.shape[1], 64):
            leaf_masks = load_lanes64(row_masks[coalitions.rows[i]], start_leaf)
            candidate_bits = compare_disjoint(leaf_masks, coalition | EXCLUDED_BIT)
            while candidate_bits:
                leaf = start_leaf + np.int64(find_lowest_bit(candidate_bits))
                candidate_bits &= candidate_bits - 1
                row_bits = compare_disjoint(load_lanes64(background_masks, 64 * leaf), ~coalition)
                offset = 64 * edges.leaf_margin[leaf]
                sums = load_lanes64(margins, offset) + fill_lanes64(
                    row_bits, edges.leaf_value[leaf]
                )
                store_lanes(margins, offset, sums)
        link, curve = link_and_curve
        apply_link(link, curve, coalitions.targets[i], margins, len(intercept), 64, outputs)
        for background_index in range(len(weights)):
            coalitions.values[i] += weights[background_index] * outputs[background_index]
