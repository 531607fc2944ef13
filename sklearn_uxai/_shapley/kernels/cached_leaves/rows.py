"""Explains rows one at a time, where setting up the loops of `blocks.py` would dominate."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import as_contiguous, kernel, subroutine
from sklearn_uxai._compiled.vectors import fill_lanes8, load_lanes8, prefetch_element, store_lanes
from sklearn_uxai._models.representations.trees import get_split, goes_left
from sklearn_uxai._shapley.kernels.cached_leaves.classes import (
    MASKS_PER_VECTOR,
    MAX_SLOTS,
    LeafClasses,
    TreeSlots,
)
from sklearn_uxai._shapley.kernels.cached_leaves.matches import (
    BIT_LANES,
    MATCHES_PER_PASS,
    Matches,
    allocate_matches,
    append_matches,
    score_matches,
)
from sklearn_uxai._shapley.kernels.masks import get_child_mask
from sklearn_uxai._typing import Floats, Indices

# Classes are prefetched this far ahead, which is a few dozen leaves.
_PREFETCH_DISTANCE = 512

_Nodes = NDArray[np.uint32]


class _Workspace(NamedTuple):
    """The state of one row. Nodes and splits are numbered within the current tree."""

    node_states: NDArray[np.uint32]  # (node, 2): the row's mask, and the parent among the splits
    split_values: Floats  # (chunk, split, 8): from the leaves directly below the split
    matches: Matches
    slot_values: Floats
    slot_players: NDArray[np.uint32]


def compute_row_values(
    classes: LeafClasses,
    tree_indices: Indices,
    node_values: Floats,
    encoded: Floats,
    n_players: int,
) -> Floats:
    """Return the (row, player) Shapley values of the (column, row) rows `encoded`."""
    values = np.zeros((encoded.shape[1], n_players))
    for i, row in enumerate(as_contiguous(encoded.T)):
        workspace = _Workspace(
            node_states=np.empty((classes.max_tree_nodes, 2), np.uint32),
            split_values=np.empty((classes.n_chunks, classes.max_tree_nodes // 2, 8)),
            matches=allocate_matches(classes),
            slot_values=np.zeros(MAX_SLOTS + 1),
            slot_players=np.zeros(MAX_SLOTS + 1, np.uint32),
        )
        _add_row_values(classes, tree_indices, node_values, row, workspace, values[i])
    return values


@kernel
def _add_row_values(
    classes: LeafClasses,
    tree_indices: Indices,
    node_values: Floats,
    row: Floats,
    workspace: _Workspace,
    out: Floats,
) -> None:
    """Score a row in three passes over each tree, none of which branches on the tree's shape."""
    tree_slots = classes.tree_slots
    roots = tree_slots.trees.roots
    for tree in tree_indices:
        # Each tree has one more leaf than it has splits.
        splits = tree_slots.splits[(roots[tree] - tree) // 2 : (roots[tree + 1] - tree) // 2]
        leaves = tree_slots.leaves[(roots[tree] + tree) // 2 :][: len(splits) + 1]
        if len(splits):
            root = np.uintp(roots[tree])
            has_two_chunks = (
                _write_node_states(tree_slots, root, splits, row, workspace.node_states) >= 8
            )
            _score_leaves(classes, root, leaves, node_values, has_two_chunks, workspace)
            _accumulate_splits(tree_slots, splits, has_two_chunks, workspace, out)
    for slot in range(MAX_SLOTS):
        out[workspace.slot_players[slot]] += workspace.slot_values[slot]


@subroutine
def _write_node_states(
    tree_slots: TreeSlots, root: int, splits: _Nodes, row: Floats, node_states: NDArray[np.uint32]
) -> int:
    """Write the state of every node of a tree, and return the tree's highest slot."""
    trees = tree_slots.trees
    node_states[0, 0] = 0
    max_slot = 0
    for i in range(len(splits)):
        node = np.uintp(splits[i])
        slot = int(tree_slots.slots[node])
        is_left = goes_left(get_split(trees, node), row[np.uintp(trees.column[node])])
        key = 2 * node_states[node - root, 0] + 1 - is_left
        left_state = node_states[node - root + np.uintp(1)]
        right_state = node_states[np.uintp(trees.right[node]) - root]
        left_state[0] = get_child_mask(key, np.intp(0), slot)
        right_state[0] = get_child_mask(key, np.intp(1), slot)
        left_state[1] = i
        right_state[1] = i
        max_slot = max(max_slot, slot)
    return max_slot


@subroutine
def _score_leaves(
    classes: LeafClasses,
    root: int,
    leaves: _Nodes,
    node_values: Floats,
    has_two_chunks: bool,
    workspace: _Workspace,
) -> None:
    """Sum the leaves' values at their parents, in `workspace.split_values`."""
    matches = workspace.matches
    for chunk in range(1 + has_two_chunks):
        for i in range(len(leaves) - 1):
            store_lanes(workspace.split_values[chunk], 8 * i, fill_lanes8(0, 0.0))
    leaf_index = 0
    while leaf_index < len(leaves):
        match_count = np.uintp(0)
        while leaf_index < len(leaves) and match_count < MATCHES_PER_PASS:
            leaf = np.uintp(leaves[np.uintp(leaf_index)])
            # Scoring skips too many weights for the processor to detect a sequential access.
            prefetch_start = classes.offsets[leaf] + _PREFETCH_DISTANCE
            prefetch_element(classes.masks, prefetch_start)
            for offset in range(0, MASKS_PER_VECTOR, 8):
                prefetch_element(classes.weights, prefetch_start + offset)
            row_mask = np.intp(workspace.node_states[leaf - root, 0])
            parent = np.intp(workspace.node_states[leaf - root, 1])
            match_count = append_matches(
                classes, leaf, node_values[leaf], row_mask, parent, matches, match_count
            )
            leaf_index += 1
        score_matches(classes, matches, match_count, has_two_chunks, workspace.split_values)


@subroutine
def _accumulate_splits(
    tree_slots: TreeSlots, splits: _Nodes, has_two_chunks: bool, workspace: _Workspace, out: Floats
) -> None:
    """Sum the splits' values by slot, and move a slot's sum to `out` when its player changes."""
    slot_values = workspace.slot_values
    low_sums = load_lanes8(slot_values, 0)
    high_sums = load_lanes8(slot_values, 8)
    for i in range(len(splits)):
        slot = tree_slots.slots[splits[i]]
        player = tree_slots.players[splits[i]]
        previous_player = workspace.slot_players[slot]
        workspace.slot_players[slot] = player
        is_reassigned = np.intp(player != previous_player)
        out[previous_player] += is_reassigned * slot_values[slot]
        kept_bits = ~(is_reassigned << slot)
        low_sums = low_sums * load_lanes8(BIT_LANES, 8 * (kept_bits & 255))
        low_sums = low_sums + load_lanes8(workspace.split_values[0], 8 * i)
        store_lanes(slot_values, 0, low_sums)
        if has_two_chunks:
            high_sums = high_sums * load_lanes8(BIT_LANES, 8 * (kept_bits >> 8 & 255))
            high_sums = high_sums + load_lanes8(workspace.split_values[1], 8 * i)
            store_lanes(slot_values, 8, high_sums)
