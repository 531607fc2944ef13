"""Lists the background's classes at each leaf, and routes rows to their keys."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import as_contiguous, kernel, subroutine
from sklearn_uxai._compiled.vectors import count_bits
from sklearn_uxai._models.representations.trees import (
    FlatTrees,
    get_split,
    goes_left,
    split_tree_indices,
)
from sklearn_uxai._shapley.kernels.masks import get_child_mask
from sklearn_uxai._typing import Floats, Indices, Mask

# A key is a 16-bit integer.
MAX_SLOTS = 15
# The masks that one vector comparison covers.
MASKS_PER_VECTOR = 32
# A class has a 16-bit mask and a 64-bit weight.
_BYTES_PER_CLASS = 10

Keys = NDArray[np.uint16]


class TreeSlots(NamedTuple):
    """Trees, with each split's player and slot."""

    trees: FlatTrees
    splits: NDArray[np.uint32]  # the indices of the splits
    leaves: NDArray[np.uint32]  # the indices of the leaves
    players: NDArray[np.uint32]  # (node,)
    slots: NDArray[np.uint8]  # (node,)
    slot_counts: NDArray[np.uint8]  # (node,): the distinct players on the path, with the node's

    @classmethod
    def from_trees(cls, trees: FlatTrees, column_to_player: Indices) -> Self:
        """Assign the slots."""
        is_split = trees.right >= 0
        tree_slots = cls(
            trees,
            splits=np.flatnonzero(is_split).astype(np.uint32),
            leaves=np.flatnonzero(~is_split).astype(np.uint32),
            players=column_to_player.astype(np.uint32).take(trees.column),
            slots=np.zeros(len(is_split), np.uint8),
            slot_counts=np.zeros(len(is_split), np.uint8),
        )
        path_slots = np.zeros(trees.depth.max() + 2, np.intp)
        _assign_slots(tree_slots, path_slots, np.arange(MAX_SLOTS + 1))
        return tree_slots

    def count_max_classes(self, background_count: int) -> float:
        """Return a bound on the classes of all leaves, or infinity if a key cannot hold a mask."""
        slot_counts = self.slot_counts.take(self.leaves).astype(np.intp)
        if slot_counts.max() > MAX_SLOTS:
            return np.inf
        return int(np.minimum(1 << slot_counts, background_count).sum())

    def count_max_bytes(self, background_count: int) -> float:
        """Return a bound on the memory of the classes."""
        return _BYTES_PER_CLASS * self.count_max_classes(background_count)


class PathKeys(NamedTuple):
    """The keys of some rows, along the current path."""

    keys: Keys  # (depth + 1, row): level 0 is above the root
    level_slots: Indices  # (depth + 1,): the slot of each level's split


class LeafClasses(NamedTuple):
    """The distinct failure masks of the background at each leaf, with their total weights."""

    tree_slots: TreeSlots
    offsets: NDArray[np.uint32]  # (node + 1,): the start of each node's classes
    masks: Keys
    weights: Floats
    n_levels: int
    max_slots: int
    max_tree_nodes: int
    max_leaf_classes: int

    @classmethod
    def from_background(cls, tree_slots: TreeSlots, encoded: Floats, weights: Floats) -> Self:
        """List the classes of the (column, row) background `encoded`."""
        trees = tree_slots.trees
        capacity = int(tree_slots.count_max_classes(len(weights))) + MASKS_PER_VECTOR
        max_slots = max(8, int(tree_slots.slot_counts.max()))
        classes = cls(
            tree_slots,
            offsets=np.zeros(len(trees.right) + 1, np.uint32),
            masks=np.empty(capacity, np.uint16),
            weights=np.empty(capacity),
            n_levels=int(trees.depth.max()) + 1,
            max_slots=max_slots,
            max_tree_nodes=int(np.diff(trees.roots).max()),
            max_leaf_classes=min(len(weights), 1 << max_slots),
        )
        path = classes.create_path_keys(len(weights))
        buffers = np.zeros(1 << max_slots, bool), np.zeros(1 << max_slots)
        encoded = as_contiguous(encoded)
        for tree_batch in split_tree_indices(trees, np.arange(len(trees.outputs)), len(weights)):
            _list_classes(classes, tree_batch, encoded, as_contiguous(weights), path, *buffers)
        length = classes.offsets[-1] + MASKS_PER_VECTOR
        return classes._replace(
            masks=classes.masks[:length].copy(), weights=classes.weights[:length].copy()
        )

    @property
    def n_chunks(self) -> int:
        """The number of vectors that hold a value for each slot."""
        return (self.max_slots + 7) // 8

    def create_path_keys(self, row_count: int) -> PathKeys:
        """Return the keys of rows that are above the root."""
        keys = np.zeros((self.n_levels, row_count), np.uint16)
        return PathKeys(keys, np.zeros(self.n_levels, np.intp))


@kernel
def _assign_slots(tree_slots: TreeSlots, path_slots: Indices, slot_players: Indices) -> None:
    """Give each split the slot that its player has on the path, or else a free one.

    A slot that changes players costs a pass over the rows. So among the first 8, which are one
    vector, a player gets the slot that it last had, or else that of the least used player.
    `path_slots` holds the bitmask of the slots on the path, for each depth.
    """
    for node in range(len(tree_slots.players)):
        depth = tree_slots.trees.depth[node]
        used_bits = path_slots[depth]
        slot_count = count_bits(used_bits)
        if tree_slots.trees.right[node] >= 0 and slot_count <= MAX_SLOTS:
            player = np.intp(tree_slots.players[node])
            slot = slot_count
            max_priority = -1
            for candidate in range(max(8, slot_count)):
                priority = slot_players[candidate]  # players are numbered from the most used
                is_used = used_bits >> candidate & 1
                if priority == player:
                    priority = (2 + is_used) << 32
                elif is_used:
                    continue
                if priority > max_priority:
                    max_priority = priority
                    slot = candidate
            slot_players[slot] = player
            tree_slots.slots[node] = slot
            used_bits |= 1 << slot
        path_slots[depth + 1] = used_bits
        tree_slots.slot_counts[node] = count_bits(used_bits)


@subroutine
def _get_branch(trees: FlatTrees, node: int) -> int:
    """Return 1 for a right child, and 0 for a left child or a root."""
    return np.intp(trees.depth[node] > 0 and trees.right[node - 1] < 0)  # type: ignore[return-value]


@subroutine
def route_rows(tree_slots: TreeSlots, node: int, encoded: Floats, path: PathKeys) -> None:
    """Write the rows' keys at the split `node`, given those at its parent."""
    trees = tree_slots.trees
    depth = trees.depth[node]
    parent_keys = path.keys[depth]
    keys = path.keys[depth + 1]
    path.level_slots[depth + 1] = tree_slots.slots[node]
    branch = np.uint16(_get_branch(trees, node))
    failure_bit = np.uint16(2 << path.level_slots[depth])
    values = encoded[trees.column[node]]
    split = get_split(trees, node)
    threshold, is_missing_left, table = split
    # Each kind of split has a separate loop, so that the numeric ones vectorize.
    if len(table):
        for i in range(len(keys)):
            is_right = not goes_left(split, values[i])
            keys[i] = _get_child_key(parent_keys[i], branch, failure_bit, is_right)
    elif is_missing_left:
        for i in range(len(keys)):
            keys[i] = _get_child_key(parent_keys[i], branch, failure_bit, values[i] > threshold)
    else:
        for i in range(len(keys)):
            is_right = not values[i] <= threshold
            keys[i] = _get_child_key(parent_keys[i], branch, failure_bit, is_right)


@subroutine
def _get_child_key(key: int, branch: int, failure_bit: int, is_right: bool) -> int:
    """Extend `get_child_mask` to a key, in 16 bits so that a vector holds more rows."""
    has_failed = np.uint16(key & 1) != branch
    mask_bits = np.uint16(key & 0xFFFE) | (failure_bit if has_failed else np.uint16(0))
    return np.uint16(mask_bits | is_right)  # type: ignore[return-value]


@kernel
def _list_classes(
    classes: LeafClasses,
    tree_indices: Indices,
    encoded: Floats,
    weights: Floats,
    path: PathKeys,
    is_listed: Mask,
    mask_weights: Floats,
) -> None:
    """Route the background through consecutive trees, and sum its weights by mask at each leaf.

    `is_listed` and `mask_weights` are indexed by mask, and are zero between leaves.
    """
    trees = classes.tree_slots.trees
    for tree in tree_indices:
        for node in range(trees.roots[tree], trees.roots[tree + 1]):
            start = np.uintp(classes.offsets[node])
            stop = start
            if trees.right[node] >= 0:
                route_rows(classes.tree_slots, node, encoded, path)
            else:
                keys = path.keys[trees.depth[node]]
                slot = path.level_slots[trees.depth[node]]
                branch = _get_branch(trees, node)
                for i in range(len(keys)):
                    mask = np.uintp(get_child_mask(keys[i], branch, slot))
                    # To avoid a branch, a repeated mask is written too, and then overwritten.
                    classes.masks[stop] = mask
                    stop += np.uintp(not is_listed[mask])
                    is_listed[mask] = True
                    mask_weights[mask] += weights[i]
                for class_index in range(start, stop):
                    mask = np.uintp(classes.masks[class_index])
                    classes.weights[class_index] = mask_weights[mask]
                    mask_weights[mask] = 0.0
                    is_listed[mask] = False
            classes.offsets[node + 1] = stop
