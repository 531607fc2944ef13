"""Explains a block of rows together, and scores each distinct key at a split only once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, as_contiguous, kernel, subroutine
from sklearn_uxai._compiled.vectors import (
    append_bit_indices,
    compare_disjoint,
    fill_lanes8,
    load_lanes8,
    load_lanes64,
    store_lanes,
)
from sklearn_uxai._models.representations.trees import FlatTrees, split_tree_indices
from sklearn_uxai._shapley.kernels.cached_leaves.classes import (
    Keys,
    LeafClasses,
    PathKeys,
    route_rows,
)
from sklearn_uxai._shapley.kernels.cached_leaves.matches import (
    MATCHES_PER_PASS,
    Matches,
    allocate_matches,
    append_matches,
    score_matches,
)
from sklearn_uxai._shapley.kernels.masks import get_child_mask
from sklearn_uxai._typing import Floats, Indices

# The values of this many splits' keys fit in a processor's first-level cache.
_QUEUE_CAPACITY = 4


class _Queue(NamedTuple):
    """Scored splits, whose values are added to the rows' sums in a single pass."""

    row_keys: Keys  # (position, row)
    distinct_keys: NDArray[np.uint32]  # (position, up to one for each row)
    key_counts: Indices  # (position,)
    key_values: Floats  # (position, chunk, key, 8): zero for every other key


class _Workspace(NamedTuple):
    """The state of a block of rows."""

    path: PathKeys
    is_key_used: NDArray[np.uint8]  # zero between splits
    matches: Matches
    queue: _Queue
    slot_values: Floats  # (chunk, row, 8)
    slot_players: Indices


def compute_block_values(
    classes: LeafClasses,
    tree_indices: Indices,
    node_values: Floats,
    encoded: Floats,
    n_players: int,
) -> Floats:
    """Return the (row, player) Shapley values of the (column, row) rows `encoded`."""
    row_count = encoded.shape[1]
    workspace = _create_workspace(classes, row_count)
    encoded = as_contiguous(encoded)
    out = np.zeros((n_players, row_count))
    for tree_batch in split_tree_indices(classes.tree_slots.trees, tree_indices, row_count):
        _add_block_values(classes, tree_batch, node_values, encoded, workspace, out)
    for slot, player in enumerate(workspace.slot_players):
        out[player] += workspace.slot_values[slot // 8, :, slot % 8]
    return out.T


def _create_workspace(classes: LeafClasses, row_count: int) -> _Workspace:
    key_count = 2 << classes.max_slots
    queue = _Queue(
        row_keys=np.zeros((_QUEUE_CAPACITY, row_count), np.uint16),
        distinct_keys=np.empty((_QUEUE_CAPACITY, row_count + 8), np.uint32),  # padded for a store
        key_counts=np.zeros(_QUEUE_CAPACITY, np.intp),
        key_values=allocate_aligned_zeros((_QUEUE_CAPACITY, classes.n_chunks, key_count, 8)),
    )
    return _Workspace(
        path=classes.create_path_keys(row_count),
        is_key_used=np.zeros(key_count, np.uint8),
        matches=allocate_matches(classes),
        queue=queue,
        slot_values=allocate_aligned_zeros((classes.n_chunks, row_count, 8)),
        slot_players=np.zeros(classes.max_slots, np.intp),
    )


@kernel
def _add_block_values(
    classes: LeafClasses,
    tree_indices: Indices,
    node_values: Floats,
    encoded: Floats,
    workspace: _Workspace,
    out: Floats,
) -> None:
    """At each split above a leaf, score each distinct key once, and add that to the key's rows.

    The values accumulate by slot, and move to `out` when another player takes the slot. The
    last ones remain in `workspace`.
    """
    tree_slots = classes.tree_slots
    trees = tree_slots.trees
    slot_players = workspace.slot_players
    queue_length = np.intp(0)
    chunk_count = np.intp(1)
    for tree in tree_indices:
        for node in range(trees.roots[tree], trees.roots[tree + 1]):
            if trees.right[node] < 0:
                continue
            route_rows(tree_slots, node, encoded, workspace.path)
            slot = np.intp(tree_slots.slots[node])
            is_reassigned = slot_players[slot] != tree_slots.players[node]
            # A split with two chunks has too many keys to share the cache with later splits.
            if is_reassigned or queue_length == _QUEUE_CAPACITY or chunk_count > 1:
                _drain_queue(workspace.queue, queue_length, chunk_count, workspace.slot_values)
                queue_length = np.intp(0)
                chunk_count = np.intp(1)
            if is_reassigned:
                _flush_slot(workspace.slot_values, slot, out[slot_players[slot]])
                slot_players[slot] = tree_slots.players[node]
            if _is_scored(trees, node_values, np.uintp(node + 1)) or _is_scored(
                trees, node_values, np.uintp(trees.right[node])
            ):
                keys = workspace.path.keys[trees.depth[node] + 1]
                _enqueue_keys(keys, max(8, tree_slots.slot_counts[node]), queue_length, workspace)
                _score_keys(classes, node, node_values, queue_length, workspace)
                queue_length += 1
                chunk_count = np.intp((tree_slots.slot_counts[node] + 7) // 8)
    _drain_queue(workspace.queue, queue_length, chunk_count, workspace.slot_values)


@subroutine
def _is_scored(trees: FlatTrees, node_values: Floats, node: int) -> bool:
    """Return whether `node` is a nonzero leaf. Most leaves of a classification forest are 0."""
    return bool(trees.right[node] < 0 and node_values[node] != 0)


@subroutine
def _enqueue_keys(keys: Keys, slot_count: int, position: int, workspace: _Workspace) -> None:
    """Copy `keys` to the queue, and list the distinct ones by marking them in a table."""
    is_key_used = workspace.is_key_used
    row_keys = workspace.queue.row_keys[position]
    distinct_keys = workspace.queue.distinct_keys[position]
    for i in range(len(keys)):
        row_keys[i] = keys[i]
    for i in range(len(keys)):
        is_key_used[keys[i]] = 1
    key_count = np.intp(0)
    for start in range(0, 2 << slot_count, 64):
        used_bits = ~compare_disjoint(load_lanes64(is_key_used, start), 1)
        key_count = append_bit_indices(used_bits, start, distinct_keys, key_count)
    for i in range(key_count):
        is_key_used[distinct_keys[i]] = 0
    workspace.queue.key_counts[position] = key_count


@subroutine
def _score_keys(
    classes: LeafClasses, node: int, node_values: Floats, position: int, workspace: _Workspace
) -> None:
    """Write each distinct key's values, from the leaves directly below `node`, to the queue."""
    tree_slots = classes.tree_slots
    matches = workspace.matches
    keys = workspace.queue.distinct_keys[position, : workspace.queue.key_counts[position]]
    key_values = workspace.queue.key_values[position]
    slot = np.intp(tree_slots.slots[node])
    for branch in range(2):
        leaf = np.uintp(tree_slots.trees.right[node] if branch else node + 1)
        key_index = 0
        while _is_scored(tree_slots.trees, node_values, leaf) and key_index < len(keys):
            match_count = np.uintp(0)
            while key_index < len(keys) and match_count < MATCHES_PER_PASS:
                key = np.intp(keys[np.uintp(key_index)])
                row_mask = get_child_mask(key, branch, slot)
                match_count = append_matches(
                    classes, leaf, node_values[leaf], row_mask, key, matches, match_count
                )
                key_index += 1
            score_matches(
                classes, matches, match_count, tree_slots.slot_counts[node] > 8, key_values
            )


@subroutine
def _drain_queue(queue: _Queue, queue_length: int, chunk_count: int, slot_values: Floats) -> None:
    """Add the queued values to the rows' `slot_values`, and reset them to 0."""
    for chunk in range(chunk_count):
        # With a constant length, the compiler unrolls the loop over the queue.
        if queue_length > 2:
            _add_key_values(queue, np.intp(_QUEUE_CAPACITY), chunk, slot_values[chunk])
        elif queue_length == 2:
            _add_key_values(queue, np.intp(2), chunk, slot_values[chunk])
        elif queue_length == 1:
            _add_key_values(queue, np.intp(1), chunk, slot_values[chunk])
        for position in range(queue_length):
            key_values = queue.key_values[position, chunk]
            for i in range(queue.key_counts[position]):
                store_lanes(key_values, 8 * queue.distinct_keys[position, i], fill_lanes8(0, 0.0))


@subroutine
def _add_key_values(queue: _Queue, queue_length: int, chunk: int, row_sums: Floats) -> None:
    """Add to each row's sums the values of its keys, in the order of the queue."""
    for i in range(len(row_sums)):
        lanes = load_lanes8(row_sums, 8 * i)
        for position in range(queue_length):
            key_values = queue.key_values[position, chunk]
            lanes = lanes + load_lanes8(key_values, 8 * queue.row_keys[position, i])
        store_lanes(row_sums, 8 * i, lanes)


@subroutine
def _flush_slot(slot_values: Floats, slot: int, out: Floats) -> None:
    """Add the rows' values in `slot` to `out`, and reset them to 0."""
    chunk_values = slot_values[slot >> 3]
    lane = np.uintp(slot & 7)
    for i in range(len(out)):
        out[i] += chunk_values[i, lane]
        chunk_values[i, lane] = 0.0
