"""Coalition values of a sum of trees with a link, such as a boosted classifier's probabilities.

A row's *failure mask* at a leaf is the bitmask of the players for which the row fails a split on
the path to that leaf. A masked row reaches the leaf if its coalition contains the background row's
mask and is disjoint from the explained row's. The leaf is therefore *reachable* only if the two
masks are disjoint. Each reachable leaf is expanded into Möbius coefficients. A subset-sum (zeta)
transform over the players on which the two rows differ then gives the margin of every coalition.

The three most used players, in the lowest bits, are not transformed. Their 8 coalitions are the
lanes of one SIMD vector, so `mask & 7` selects lanes and `mask & ~7` is the offset of a vector.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import (
    allocate_aligned_zeros,
    kernel,
    round_up_to_multiple,
    subroutine,
)
from sklearn_uxai._compiled.vectors import (
    compare_disjoint,
    count_bits,
    fill_lanes8,
    find_lowest_bit,
    load_lanes8,
    load_lanes64,
    store_lanes,
)
from sklearn_uxai._models.representations.trees import Edges, FlatTrees, mark_off_path
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._shapley.kernels.reduction import Reduction, reduce_margins
from sklearn_uxai._typing import Floats, Indices, Mask

# Keeps the masks of one kernel call's explained rows in the CPU cache.
_MASKS_PER_TILE = 2**17
# Bounds the time of one kernel call, because Ctrl-C waits for the call.
_COALITIONS_PER_TILE = 2**28
# Bounds the memory of the background rows' masks, and the time of one kernel call.
_BACKGROUND_ROWS_PER_TILE = 128
# The players whose coalitions are the 8 lanes of a vector.
_N_LANE_PLAYERS = 3
# Set in every explained row's mask, so that setting it in a background row's excludes the leaf.
EXCLUDED_BIT = 1 << 30

# The bitmask of the lanes that reach a leaf, indexed by the low three bits of each failure mask.
_LANE_BITMASKS = np.array(
    [
        sum(
            1 << lane
            for lane in range(8)
            if lane & background_mask == background_mask and not lane & row_mask
        )
        for row_mask in range(8)
        for background_mask in range(8)
    ],
    np.uint8,
)


class _Workspace(NamedTuple):
    """The buffers for one (row, background row) pair."""

    reachable_leaves: NDArray[np.uint32]
    coefficients: Floats  # (margin, coalition), flattened; all zero between pairs
    n_coalitions: int
    subsets: Indices  # of the differing players, as bitmasks over all players
    margins: Floats  # (margin, subset), flattened


class BackgroundTile(NamedTuple):
    """The quantities that depend only on a tile of background rows."""

    masks: NDArray[np.int32]  # (row, leaf), with the leaves that the row reaches excluded
    leaf_values: Floats  # (row, tree): the value of the leaf that the row reaches
    margins: Floats  # (row, margin)
    start_row: int  # the tile's offset in the background


def generate_background_tiles(
    trees: FlatTrees, edges: Edges, intercept: Floats, background: Floats
) -> Iterator[BackgroundTile]:
    """Route the (column, row) `background` through the trees, a tile at a time."""
    for start in range(0, background.shape[1], _BACKGROUND_ROWS_PER_TILE):
        rows = background[:, start : start + _BACKGROUND_ROWS_PER_TILE]
        row_count = rows.shape[1]
        tile = BackgroundTile(
            masks=write_failure_masks(trees, edges, rows, allocate_masks(edges, row_count)),
            leaf_values=np.empty((row_count, len(trees.outputs))),
            margins=np.tile(intercept, (row_count, 1)),
            start_row=start,
        )
        _exclude_background_leaves(edges, tile)
        yield tile


def count_tile_bytes(trees: FlatTrees, edges: Edges, row_count: int) -> int:
    """Return the memory of the masks and leaf values for `row_count` background rows."""
    return row_count * (4 * _count_padded_leaves(edges) + 8 * len(trees.outputs))


def enumerate_pairs(
    trees: FlatTrees,
    edges: Edges,
    n_margins: int,
    rows: Floats,
    tiles: Iterable[BackgroundTile],
    features: Indices,
    reduction: Reduction,
) -> None:
    """Compute and reduce the margins of all coalitions, for each (row, background row) pair.

    `rows` are encoded, as (column, row). Players should be numbered in decreasing order of use.
    `features` maps them to their indices in `reduction.out`.
    """
    n_bits = max(len(features), _N_LANE_PLAYERS)
    n_leaves = len(edges.leaf_value)
    workspace = _Workspace(
        reachable_leaves=np.empty(n_leaves + 64, np.uint32),  # padded for unconditional writes
        coefficients=allocate_aligned_zeros(n_margins << n_bits),
        n_coalitions=1 << n_bits,
        subsets=np.zeros(1 << (n_bits - _N_LANE_PLAYERS), np.intp),
        margins=allocate_aligned_zeros(n_margins << n_bits),
    )
    max_coalitions_per_row = _BACKGROUND_ROWS_PER_TILE << n_bits
    rows_per_tile = max(
        min(_MASKS_PER_TILE // n_leaves, _COALITIONS_PER_TILE // max_coalitions_per_row), 1
    )
    row_buffer = allocate_masks(edges, min(rows_per_tile, rows.shape[1]))
    for tile in tiles:
        for start in range(0, rows.shape[1], rows_per_tile):
            raise_if_interrupted()
            row_masks = write_failure_masks(
                trees, edges, rows[:, start : start + rows_per_tile], row_buffer, EXCLUDED_BIT
            )
            _enumerate_tile(edges, row_masks, start, tile, features, workspace, reduction)


def _count_padded_leaves(edges: Edges) -> int:
    return round_up_to_multiple(len(edges.leaf_value), 64)


def allocate_masks(edges: Edges, n_rows: int) -> NDArray[np.int32]:
    """Allocate masks for `write_failure_masks`, padded with excluded leaves to a multiple of 64."""
    masks = allocate_aligned_zeros((n_rows, _count_padded_leaves(edges)), np.int32)
    masks[:] = EXCLUDED_BIT
    return masks


def write_failure_masks(
    trees: FlatTrees, edges: Edges, encoded: Floats, masks: NDArray[np.int32], root_mask: int = 0
) -> NDArray[np.int32]:
    """Write the (row, leaf) failure masks to the first rows of `masks`, and return those rows.

    The bits of `root_mask` are set in every mask.
    """
    n_rows = encoded.shape[1]
    path_masks = np.full((edges.depth.max() + 1, n_rows), root_mask, np.int32)
    leaf_buffer = np.empty((16, n_rows), np.int32)
    _propagate_masks(edges, mark_off_path(trees, encoded), path_masks, leaf_buffer, masks)
    return masks[:n_rows]


@kernel
def _propagate_masks(
    edges: Edges,
    is_off_path: Mask,
    path_masks: NDArray[np.int32],
    leaf_buffer: NDArray[np.int32],
    masks: NDArray[np.int32],
) -> None:
    """Propagate each row's mask down the trees, setting the player's bit at each failed split.

    `is_off_path` is (node, row), `path_masks` is (depth, row), and `masks` is (row, leaf).
    `leaf_buffer` is (16, row): leaves are transposed 16 at a time, which fills one cache line.
    """
    for node in range(len(edges.depth)):
        depth = edges.depth[node]
        leaf = edges.leaf[node]
        parent_masks = path_masks[depth - (depth > 0)]  # a root is its own parent
        node_masks = path_masks[depth] if leaf < 0 else leaf_buffer[leaf & 15]
        is_failure = is_off_path[node]
        shift = np.int32(edges.player[node])
        for row_index in range(len(node_masks)):
            node_masks[row_index] = (
                parent_masks[row_index] | np.int32(is_failure[row_index]) << shift
            )
        if leaf >= 0 and (leaf & 15 == 15 or leaf == len(edges.leaf_value) - 1):
            for row_index in range(len(node_masks)):
                row_masks = masks[row_index, leaf & ~15 :]
                for i in range((leaf & 15) + 1):
                    row_masks[i] = leaf_buffer[i, row_index]


@kernel
def _exclude_background_leaves(edges: Edges, tile: BackgroundTile) -> None:
    """Add the leaves that each background row reaches to its margins, and exclude them.

    The other leaves of a tree then contribute their difference from that leaf.
    """
    for row, masks in enumerate(tile.masks):
        for start_leaf in range(0, len(masks), 64):
            reached_bits = compare_disjoint(load_lanes64(masks, start_leaf), -1)  # empty masks
            while reached_bits:
                leaf = np.uint64(start_leaf) + find_lowest_bit(reached_bits)
                reached_bits &= reached_bits - 1
                tile.leaf_values[row, edges.leaf_tree[leaf]] = edges.leaf_value[leaf]
                tile.margins[row, edges.leaf_margin[leaf]] += edges.leaf_value[leaf]
                masks[leaf] = EXCLUDED_BIT


@kernel
def _enumerate_tile(
    edges: Edges,
    row_masks: NDArray[np.int32],
    start_row: int,
    tile: BackgroundTile,
    features: Indices,
    workspace: _Workspace,
    reduction: Reduction,
) -> None:
    """For each pair, find the reachable leaves, compute the coalitions' margins, and reduce."""
    background_masks = tile.masks
    n_margins = tile.margins.shape[1]
    for background_index in range(len(background_masks)):
        for row_index in range(len(row_masks)):
            n_reachable = _find_reachable_leaves(
                row_masks[row_index],
                background_masks[background_index],
                workspace.reachable_leaves,
            )
            if n_reachable == 0:
                continue
            differing_bits = _scatter_coefficients(
                edges,
                row_masks[row_index],
                background_masks[background_index],
                tile.leaf_values[background_index],
                n_reachable,
                workspace,
            )
            n_players = _sum_subsets(differing_bits, tile.margins[background_index], workspace)
            player_bits = differing_bits | 7  # lane players that do not differ become padding
            for i in range(n_players):
                player = np.int64(find_lowest_bit(player_bits))
                player_bits &= player_bits - 1
                reduction.features[i] = features[player] if differing_bits >> player & 1 else -1
            reduce_margins(
                reduction,
                workspace.margins,
                n_margins,
                n_players,
                start_row + row_index,
                tile.start_row + background_index,
            )


@subroutine
def _find_reachable_leaves(
    row_masks: NDArray[np.int32], background_masks: NDArray[np.int32], leaves: NDArray[np.uint32]
) -> int:
    """Write the leaves whose two masks are disjoint to `leaves`, and return their number."""
    n_reachable = 0
    for start_leaf in range(0, len(row_masks), 64):
        reachable_bits = compare_disjoint(
            load_lanes64(row_masks, start_leaf), load_lanes64(background_masks, start_leaf)
        )
        new_leaves = leaves[n_reachable:]
        offset = np.uint64(start_leaf)
        n_reachable += count_bits(reachable_bits)
        # Writing 8 entries unconditionally is cheaper than a mispredicted branch.
        n_written = 0
        while True:
            for i in range(8):
                new_leaves[np.uintp(n_written + i)] = offset + find_lowest_bit(reachable_bits)
                reachable_bits &= reachable_bits - 1
            if not reachable_bits:
                break
            n_written += 8
    return n_reachable


@subroutine
def _scatter_coefficients(
    edges: Edges,
    row_masks: NDArray[np.int32],
    background_masks: NDArray[np.int32],
    background_leaf_values: Floats,
    n_leaves: int,
    workspace: _Workspace,
) -> int:
    """Add the reachable leaves' Möbius coefficients, and return a bitmask of the differing players.

    By inclusion-exclusion, a leaf has one term for each subset of the explained row's mask. Three
    passes add the empty subset, the full mask, and the other subsets. Each pass keeps only the
    leaves that the next one needs, so that none branches on the size of a mask.
    """
    leaves = workspace.reachable_leaves
    coefficients = workspace.coefficients
    n_coalitions = workspace.n_coalitions
    differing_bits = 0
    for pass_index in range(3):
        n_remaining = np.uintp(0)
        for i in range(n_leaves):
            leaf = leaves[i]
            row_mask = np.int64(row_masks[leaf]) ^ EXCLUDED_BIT
            background_mask = np.int64(background_masks[leaf])
            lane_bits = _LANE_BITMASKS[np.uintp((row_mask & 7) * 8 + (background_mask & 7))]
            value = edges.leaf_value[leaf] - background_leaf_values[edges.leaf_tree[leaf]]
            offset = edges.leaf_margin[leaf] * n_coalitions + (background_mask & ~7)
            high_bits = row_mask & ~7
            leaves[n_remaining] = leaf
            if pass_index == 0:
                differing_bits |= row_mask | background_mask
                _add_term(coefficients, offset, np.int64(0), lane_bits, value)
                n_remaining += np.uintp(high_bits != 0)
            elif pass_index == 1:
                _add_term(coefficients, offset, high_bits, lane_bits, value)
                n_remaining += np.uintp(high_bits & (high_bits - 1) != 0)  # two or more bits
            else:
                subset = high_bits & (high_bits - 1)
                while subset:
                    _add_term(coefficients, offset, subset, lane_bits, value)
                    subset = high_bits & (subset - 1)
        n_leaves = np.intp(n_remaining)
    return differing_bits


@subroutine
def _add_term(coefficients: Floats, offset: int, subset: int, lane_bits: int, value: float) -> None:
    """Add the inclusion-exclusion term `(-1)**|subset| * value` to the lanes in `lane_bits`."""
    signed_value = value * (1 - 2 * (count_bits(subset) & 1))
    sums = load_lanes8(coefficients, offset + subset) + fill_lanes8(lane_bits, signed_value)
    store_lanes(coefficients, offset + subset, sums)


@subroutine
def _sum_subsets(differing_bits: int, background_margins: Floats, workspace: _Workspace) -> int:
    """Compute `workspace.margins` from the Möbius coefficients, by a subset-sum transform.

    The coefficients of the differing players' subsets are first moved to a contiguous array, and
    reset to 0. Return the number of players in that array, which includes the lane players.
    """
    subsets = workspace.subsets
    margins = workspace.margins
    coefficients = workspace.coefficients
    n_vectors = 1
    high_bits = differing_bits & ~7
    while high_bits:
        for i in range(n_vectors):
            subsets[np.uintp(n_vectors + i)] = subsets[i] | (high_bits & -high_bits)
        n_vectors *= 2
        high_bits &= high_bits - 1
    n_subsets = 8 * n_vectors
    for margin_index in range(len(background_margins)):
        start = margin_index * n_subsets
        for i in range(n_vectors):
            source_offset = margin_index * workspace.n_coalitions + subsets[i]
            store_lanes(margins, start + 8 * i, load_lanes8(coefficients, source_offset))
            store_lanes(coefficients, source_offset, fill_lanes8(0, 0.0))
        store_lanes(margins, start, load_lanes8(margins, start) + background_margins[margin_index])
    player_bit = 8
    while player_bit < n_subsets:
        offset = player_bit
        while offset < n_subsets * len(background_margins):
            sums = load_lanes8(margins, offset) + load_lanes8(margins, offset - player_bit)
            store_lanes(margins, offset, sums)
            offset = (offset + 8) | player_bit  # the next vector whose subsets contain the player
        player_bit *= 2
    return count_bits(differing_bits | 7)
