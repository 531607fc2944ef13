"""Exact Shapley values of a sum of trees, at a cost that is additive in rows and background rows.

A row's *failure mask* at a node is the bitmask of the features for which the row fails a split on
the path to that node. A masked row reaches a leaf if its coalition contains the background row's
mask and is disjoint from the explained row's. No coalition does so unless the two masks are
disjoint, or *compatible*. A leaf's Shapley values therefore depend on the two masks alone. Rows
with equal masks form an equivalence *class*, and each leaf is scored once per pair of classes.

Bit i of a mask is *slot* i: the i-th distinct feature on the current path. Attributions are
accumulated by slot, in *chunks* of 8 slots that are one SIMD vector each. For interactions, each
slot has one entry for every lower slot, padded to whole chunks.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import beta

from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, as_contiguous, kernel, subroutine
from sklearn_uxai._compiled.vectors import (
    compare_disjoint,
    count_bits,
    create_low_mask,
    fill_lanes8,
    find_lowest_bit,
    load_lanes8,
    load_lanes64,
    store_lanes,
)
from sklearn_uxai._models.representations.trees import (
    FlatTrees,
    get_split,
    goes_left,
    split_tree_indices,
)
from sklearn_uxai._shapley.kernels.reduction import get_pair_index
from sklearn_uxai._typing import Floats, Indices, Mask

# The class of a dropped row, and the content of an empty hash bucket.
_NO_CLASS = -1
# A large odd constant, for multiplicative hashing of masks.
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D

# A tuple with one item for each 64-bit word of a mask. Only its length is used: that is known at
# compile time, so loops over words are unrolled.
_WordTuple = tuple[int, ...]


class WeightedRows(NamedTuple):
    """Encoded rows. The weight of a (row, background row) pair is the dot product of `factors`."""

    encoded: Floats  # (column, row)
    factors: Floats  # (row, rank)


class _Partition(NamedTuple):
    """The explained rows or the background rows, grouped into classes at each level of the path.

    Level 0 is above the root. A row's *key* is twice its class, plus 1 if the level's node sends
    it right. Rows that are compatible with no row of the other partition are dropped.
    """

    encoded: Floats
    factors: Floats
    n_rows: Indices  # (level,)
    row_indices: NDArray[np.uint32]  # (level, row)
    keys: NDArray[np.uint32]  # (level, row)
    is_key_used: Mask  # (level, key + 2): dropped rows have the keys -2 and -1
    n_classes: Indices  # (level,)
    masks: NDArray[np.int64]  # (level, word, class)
    child_classes: NDArray[np.int32]  # the class of each key in the child being entered
    hash_table: NDArray[np.int32]  # from mask to class


class _Workspace(NamedTuple):
    """The current path, the Shapley weights, and the attributions accumulated by slot."""

    nodes: Indices  # (level,)
    subtree_ends: Indices  # (level,): the index after the last node of the level's subtree
    slots: Indices  # (level,): the slot of the feature that the level's node splits on
    is_new_slot: Mask  # (level,): whether no ancestor splits on that feature
    player_to_slot: Indices  # -1 for a player that is not on the path
    mask: NDArray[np.int64]  # (word,): the mask of the key being processed
    # Shapley weights, indexed by the bit counts of the background row's mask and the row's mask.
    background_mask_weights: Floats  # for a feature or pair in the background row's mask
    row_mask_weights: Floats  # for a feature or pair in the row's mask
    cross_weights: Floats  # for a pair with one feature in each mask
    pair_offsets: Indices  # (slot + 1,): each slot's first chunk; empty without interactions
    slot_to_player: Indices
    class_factors: Floats  # (background class + 1, rank): the sum of each class's factors
    key_attributions: Floats  # (key, chunk, rank, 8), flattened
    slot_attributions: Floats  # (chunk, row, 8), flattened


def sum_over_background(
    trees: FlatTrees,
    tree_indices: Indices,
    node_values: Floats,
    column_to_player: Indices,
    n_interacting_players: int,
    rows: WeightedRows,
    background: WeightedRows,
) -> Floats:
    """Return each row's Shapley values, as (player, row), in a weighted sum over `background`.

    If `n_interacting_players` is not 0, it is the total number of players, and the result is their
    interaction values instead, as (pair of players, row).
    """
    n_players = int(column_to_player.max()) + 1
    n_levels = int(trees.depth.max()) + 2
    n_slots = min(n_players, n_levels - 2)
    n_words = 1 << (max(n_slots - 1, 0) // 64).bit_length()
    n_rows, rank = rows.factors.shape
    n_background = len(background.factors)

    if n_interacting_players:
        interaction_order = 2
        pair_offsets = np.cumsum([0, *(np.arange(n_slots) + 7) // 8])
        n_chunks = pair_offsets[-1] + 1
    else:
        interaction_order = 1
        pair_offsets = np.empty(0, np.intp)
        n_chunks = n_slots // 8 + 1
    weights = beta(*np.ogrid[1 : n_slots + 2, 1 : n_slots + 2])
    workspace = _Workspace(
        nodes=np.zeros(n_levels, np.intp),
        subtree_ends=np.zeros(n_levels, np.intp),
        slots=np.zeros(n_levels, np.intp),
        is_new_slot=np.zeros(n_levels, bool),
        player_to_slot=np.full(n_players, -1),
        mask=np.zeros(n_words, np.int64),
        background_mask_weights=np.zeros(weights.shape),
        row_mask_weights=np.zeros(weights.shape),
        cross_weights=np.zeros(weights.shape),
        pair_offsets=pair_offsets,
        slot_to_player=np.zeros(n_slots + 1, np.intp),
        class_factors=np.empty((n_background + 1, rank)),
        key_attributions=allocate_aligned_zeros(2 * n_rows * n_chunks * rank * 8),
        slot_attributions=allocate_aligned_zeros(n_chunks * n_rows * 8),
    )
    workspace.background_mask_weights[interaction_order:] = weights[:-interaction_order]
    workspace.row_mask_weights[:, interaction_order:] = weights[:, :-interaction_order]
    workspace.cross_weights[1:, 1:] = weights[:-1, :-1]

    row_partition = _create_partition(rows, n_levels, n_words)
    background_partition = _create_partition(background, n_levels, n_words)
    out = np.zeros((math.comb(n_interacting_players, 2) or n_players, n_rows))
    node_values = as_contiguous(node_values)
    is_zero = np.empty(len(node_values), bool)
    _find_zero_subtrees(trees.right, node_values, is_zero)
    for tree_batch in split_tree_indices(trees, tree_indices, n_rows + n_background):
        _traverse_trees(
            trees,
            tree_batch,
            node_values,
            is_zero,
            column_to_player,
            row_partition,
            background_partition,
            workspace,
            (0,) * n_words,
            out,
        )
    return out


def _create_partition(rows: WeightedRows, n_levels: int, n_words: int) -> _Partition:
    """Return the partition whose level 0 has all rows in one class, with an empty mask."""
    n_rows = len(rows.factors)
    partition = _Partition(
        encoded=as_contiguous(rows.encoded),
        factors=as_contiguous(rows.factors),
        n_rows=np.full(n_levels, n_rows),
        row_indices=np.empty((n_levels, n_rows), np.uint32),
        keys=np.zeros((n_levels, n_rows), np.uint32),
        is_key_used=np.zeros((n_levels, 2 * n_rows + 2), bool),
        n_classes=np.ones(n_levels, np.intp),
        masks=np.zeros((n_levels, n_words, n_rows + 64), np.int64),  # padded for 64-lane loads
        child_classes=np.empty(2 * n_rows, np.int32),
        # There are fewer than 8 buckets per key, and at most 2 keys per row.
        hash_table=np.empty(16 * n_rows, np.int32),
    )
    partition.row_indices[0] = np.arange(n_rows)
    partition.is_key_used[0, 2] = True
    return partition


@kernel
def _find_zero_subtrees(right: NDArray[np.int32], node_values: Floats, is_zero: Mask) -> None:
    """Mark the subtrees whose leaves are all 0, as most are for one output of a multiclass tree."""
    for node in range(len(right) - 1, -1, -1):
        is_leaf = right[node] < 0
        is_zero[node] = (
            node_values[node] == 0 if is_leaf else is_zero[node + 1] & is_zero[right[node]]
        )


@kernel
def _traverse_trees(
    trees: FlatTrees,
    tree_indices: Indices,
    node_values: Floats,
    is_zero: Mask,
    column_to_player: Indices,
    rows: _Partition,
    background: _Partition,
    workspace: _Workspace,
    words: _WordTuple,
    out: Floats,
) -> None:
    """Traverse each tree depth first, refining both partitions at every split.

    Subtrees without a compatible pair of classes are pruned. Attributions accumulate in
    `workspace.slot_attributions`, and move to `out` when backtracking releases their slot.
    """
    for tree in tree_indices:
        node = trees.roots[tree]
        workspace.subtree_ends[0] = trees.roots[tree + 1]
        level = np.intp(0)
        n_slots = np.intp(0)
        while level or node < workspace.subtree_ends[0]:
            if node == workspace.subtree_ends[level]:  # backtrack
                if workspace.is_new_slot[level]:
                    n_slots -= 1
                    player = column_to_player[trees.column[workspace.nodes[level]]]
                    workspace.player_to_slot[player] = -1
                    if len(workspace.pair_offsets):
                        for slot in range(n_slots):
                            lower_player = workspace.slot_to_player[slot]
                            pair_out = out[get_pair_index(player, lower_player, len(out))]
                            entry = 8 * workspace.pair_offsets[n_slots] + slot
                            _flush_slot(rows, level, entry, workspace.slot_attributions, pair_out)
                    else:
                        _flush_slot(rows, level, n_slots, workspace.slot_attributions, out[player])
                level -= 1
                continue
            if trees.right[node] < 0:  # a leaf, which was scored at its parent
                node += 1
                continue

            is_left = level > 0 and node == workspace.nodes[level] + 1
            subtree_end = (
                trees.right[workspace.nodes[level]] if is_left else workspace.subtree_ends[level]
            )
            if is_zero[node]:
                node = subtree_end
                continue
            branch = np.intp(level > 0 and not is_left)  # 0 for a left child, 1 for a right child
            _refine_classes(background, rows, level, level, branch, workspace, words)
            _refine_classes(rows, background, level, level + 1, branch, workspace, words)
            if rows.n_classes[level + 1] == 0:
                node = subtree_end
                continue
            _route_rows(trees, node, background, level)
            _route_rows(trees, node, rows, level)

            level += 1
            player = column_to_player[trees.column[node]]
            workspace.is_new_slot[level] = workspace.player_to_slot[player] < 0
            if workspace.is_new_slot[level]:
                workspace.player_to_slot[player] = n_slots
                workspace.slot_to_player[n_slots] = player
                n_slots += 1
            workspace.nodes[level] = node
            workspace.subtree_ends[level] = subtree_end
            workspace.slots[level] = workspace.player_to_slot[player]
            children = node + 1, np.intp(trees.right[node])
            is_child_scored = (
                _is_nonzero_leaf(trees, is_zero, children[0]),
                _is_nonzero_leaf(trees, is_zero, children[1]),
            )
            if is_child_scored[0] or is_child_scored[1]:
                n_chunks = (
                    workspace.pair_offsets[n_slots]
                    if len(workspace.pair_offsets)
                    else (n_slots + 7) // 8
                )
                for i in range(2 * rows.n_classes[level] * n_chunks * rows.factors.shape[1]):
                    store_lanes(workspace.key_attributions, 8 * i, fill_lanes8(0, 0.0))
                for branch in range(2):
                    if is_child_scored[branch]:
                        leaf_value = node_values[children[branch]]
                        _score_leaf(
                            rows, background, level, branch, leaf_value, n_chunks, workspace, words
                        )
                _add_key_attributions(
                    rows, level, n_chunks, workspace.key_attributions, workspace.slot_attributions
                )
            node += 1


@subroutine
def _is_nonzero_leaf(trees: FlatTrees, is_zero: Mask, node: int) -> bool:
    return trees.right[node] < 0 and not is_zero[node]


@subroutine
def _write_child_mask(
    partition: _Partition,
    level: int,
    key: int,
    branch: int,
    workspace: _Workspace,
    words: _WordTuple,
) -> None:
    """Write the mask of `key` in child `branch` to `workspace.mask`.

    It is the mask of the key's class, with the level's slot set if the key takes the other branch.
    """
    slot = workspace.slots[level]
    for word in range(len(words)):
        failure_bit = ((key & 1) ^ branch) & (slot >> 6 == word)
        workspace.mask[word] = partition.masks[level, word, key >> 1] | failure_bit << (slot & 63)


@subroutine
def _find_compatible_classes(
    partition: _Partition, level: int, start_class: int, mask: NDArray[np.int64], words: _WordTuple
) -> int:
    """Return a bitmask of the 64 classes from `start_class` that are compatible with `mask`."""
    n_classes = partition.n_classes[level] - start_class
    compatible_bits = create_low_mask(n_classes)
    for word in range(len(words)):
        offset = (level * len(words) + word) * partition.masks.shape[2] + start_class
        if n_classes <= 8:
            compatible_bits &= compare_disjoint(load_lanes8(partition.masks, offset), mask[word])
        else:
            compatible_bits &= compare_disjoint(load_lanes64(partition.masks, offset), mask[word])
    return compatible_bits


@subroutine
def _refine_classes(
    partition: _Partition,
    other_partition: _Partition,
    level: int,
    other_level: int,
    branch: int,
    workspace: _Workspace,
    words: _WordTuple,
) -> None:
    """Build the classes of child `branch` from the keys at `level`, preserving their order.

    A key is dropped unless it is compatible with a class of `other_partition` at `other_level`.
    """
    n_keys = 2 * partition.n_classes[level]
    # Two keys can have the same child mask only if an ancestor splits on the same feature.
    can_merge = not workspace.is_new_slot[level]
    n_buckets = 2
    if can_merge:
        while n_buckets < 4 * n_keys:  # a load factor of at most 1/4
            n_buckets *= 2
        for bucket in range(n_buckets):
            partition.hash_table[bucket] = _NO_CLASS
    n_classes = 0
    for key in range(n_keys):
        if not partition.is_key_used[level, key + 2]:
            continue
        _write_child_mask(partition, level, key, branch, workspace, words)
        start_class = np.intp(0)
        while start_class < other_partition.n_classes[other_level]:
            if _find_compatible_classes(
                other_partition, other_level, start_class, workspace.mask, words
            ):
                break
            start_class += 64
        else:
            partition.child_classes[key] = _NO_CLASS
            continue
        child_class = n_classes
        if can_merge:
            child_class = _find_or_insert_class(
                partition, level + 1, workspace.mask, n_classes, n_buckets, words
            )
        for word in range(len(words)):
            partition.masks[level + 1, word, child_class] = workspace.mask[word]
        partition.child_classes[key] = child_class
        n_classes += child_class == n_classes
    partition.n_classes[level + 1] = n_classes


@subroutine
def _find_or_insert_class(
    partition: _Partition,
    level: int,
    mask: NDArray[np.int64],
    new_class: int,
    n_buckets: int,
    words: _WordTuple,
) -> int:
    """Return the class with `mask`, or insert `new_class`, in a hash table with linear probing."""
    bucket = 0
    for word in range(len(words)):
        bucket = (bucket ^ mask[word] ^ mask[word] >> 32) * _HASH_MULTIPLIER >> 32
    while True:
        bucket &= n_buckets - 1
        stored_class = partition.hash_table[bucket]
        if stored_class == _NO_CLASS:
            partition.hash_table[bucket] = new_class
            return new_class
        is_equal = True
        for word in range(len(words)):
            is_equal &= partition.masks[level, word, stored_class] == mask[word]
        if is_equal:
            return stored_class
        bucket += 1


@subroutine
def _route_rows(trees: FlatTrees, node: int, partition: _Partition, level: int) -> None:
    """Copy the rows that are not dropped to the next level, with their keys for `node`'s split."""
    split = get_split(trees, node)
    column_values = partition.encoded[trees.column[node]]
    row_indices = partition.row_indices[level]
    keys = partition.keys[level]
    child_classes = partition.child_classes
    child_row_indices = partition.row_indices[level + 1]
    child_keys = partition.keys[level + 1]
    is_key_used = partition.is_key_used[level + 1]
    for key in range(2 * partition.n_classes[level + 1] + 2):
        is_key_used[key] = False
    n_child_rows = np.uintp(0)
    for i in range(partition.n_rows[level]):
        row = row_indices[i]
        child_class = child_classes[keys[i]]
        key = 2 * child_class + 1 - goes_left(split, column_values[row])
        # To avoid a branch, a dropped row is written too, and the next row overwrites it.
        child_row_indices[n_child_rows] = row
        child_keys[n_child_rows] = key
        is_key_used[np.uintp(key + 2)] = True
        n_child_rows += np.uintp(child_class != _NO_CLASS)
    partition.n_rows[level + 1] = n_child_rows


@subroutine
def _score_leaf(
    rows: _Partition,
    background: _Partition,
    level: int,
    branch: int,
    leaf_value: float,
    n_chunks: int,
    workspace: _Workspace,
    words: _WordTuple,
) -> None:
    """Add a leaf's attributions to `workspace.key_attributions`, for each key at its parent.

    For a background mask of p features and a row mask of q, each of the p gets `leaf_value` times
    B(p, q + 1), and each of the q gets `-leaf_value` times B(p + 1, q), with the beta function B.
    """
    rank = rows.factors.shape[1]
    class_factors = workspace.class_factors
    key_attributions = workspace.key_attributions
    _refine_classes(background, rows, level, level, branch, workspace, words)
    for r in range(rank):
        for background_class in range(background.n_classes[level + 1] + 1):
            class_factors[background_class, r] = 0.0
        for i in range(background.n_rows[level]):
            child_class = background.child_classes[background.keys[level, i]]
            # Row 0 of `class_factors` receives the dropped rows, and is never read.
            class_factors[child_class + 1, r] += background.factors[
                background.row_indices[level, i], r
            ]

    background_masks = background.masks[level + 1]
    for key in range(2 * rows.n_classes[level]):
        if not rows.is_key_used[level, key + 2]:
            continue
        _write_child_mask(rows, level, key, branch, workspace, words)
        q = 0
        for word in range(len(words)):
            q += count_bits(workspace.mask[word])
        for start_class in range(0, background.n_classes[level + 1], 64):
            compatible_bits = _find_compatible_classes(
                background, level + 1, start_class, workspace.mask, words
            )
            while compatible_bits:
                background_class = np.uintp(start_class) + find_lowest_bit(compatible_bits)
                compatible_bits &= compatible_bits - 1
                p = 0
                for word in range(len(words)):
                    p += count_bits(background_masks[word, background_class])
                if len(workspace.pair_offsets):
                    interactions = key_attributions[8 * key * n_chunks :]
                    weighted_value = leaf_value * class_factors[background_class + np.uintp(1), 0]
                    background_mask = background_masks[:, background_class]
                    _score_interactions(
                        background_mask, p, q, weighted_value, workspace, words, interactions
                    )
                    continue
                increment = leaf_value * workspace.background_mask_weights[p, q]
                decrement = leaf_value * workspace.row_mask_weights[p, q]
                for chunk in range(n_chunks):
                    word = chunk >> 3
                    shift = 8 * (chunk & 7)
                    terms = fill_lanes8(
                        background_masks[word, background_class] >> shift, increment
                    )
                    terms = terms - fill_lanes8(workspace.mask[word] >> shift, decrement)
                    for r in range(rank):
                        offset = 8 * ((key * n_chunks + chunk) * rank + r)
                        factor = class_factors[background_class + np.uintp(1), r]
                        sums = load_lanes8(key_attributions, offset) + terms * factor
                        store_lanes(key_attributions, offset, sums)


@subroutine
def _score_interactions(
    background_mask: NDArray[np.int64],
    p: int,
    q: int,
    leaf_value: float,
    workspace: _Workspace,
    words: _WordTuple,
    interactions: Floats,
) -> None:
    """Add a leaf's interaction values to `interactions`, for each pair of slots in the two masks.

    `background_mask` has `p` features, and the row's, `workspace.mask`, has `q`. A pair within one
    mask has the sign of `leaf_value`, and a pair with one feature in each has the opposite sign.
    """
    cross_value = -leaf_value * workspace.cross_weights[p, q]
    background_pair_value = leaf_value * workspace.background_mask_weights[p, q]
    row_pair_value = leaf_value * workspace.row_mask_weights[p, q]
    for word in range(len(words)):
        slot_bits = background_mask[word] | workspace.mask[word]
        while slot_bits:
            bit = np.intp(find_lowest_bit(slot_bits))
            slot_bits &= slot_bits - 1
            slot = 64 * word + bit
            # The value of this slot's pair with a lower slot in either mask.
            value_with_background, value_with_row = (
                (background_pair_value, cross_value)
                if background_mask[word] >> bit & 1
                else (cross_value, row_pair_value)
            )
            for chunk in range((slot + 7) // 8):
                lower_slots = create_low_mask(slot - 8 * chunk)
                offset = 8 * (workspace.pair_offsets[slot] + chunk)
                chunk_word = chunk >> 3
                shift = 8 * (chunk & 7)
                background_bits = background_mask[chunk_word] >> shift & lower_slots
                terms = fill_lanes8(background_bits, value_with_background)
                row_bits = workspace.mask[chunk_word] >> shift & lower_slots
                terms = terms + fill_lanes8(row_bits, value_with_row)
                store_lanes(interactions, offset, load_lanes8(interactions, offset) + terms)


@subroutine
def _add_key_attributions(
    rows: _Partition, level: int, n_chunks: int, key_attributions: Floats, slot_attributions: Floats
) -> None:
    """Add to each row's `slot_attributions` those of its key, weighted by the row's factors."""
    n_rows, rank = rows.factors.shape
    row_indices = rows.row_indices[level]
    keys = rows.keys[level]
    factors = rows.factors
    for chunk in range(n_chunks):
        for i in range(rows.n_rows[level]):
            row = row_indices[i]
            row_offset = 8 * (chunk * n_rows + row)
            key_offset = 8 * rank * (keys[i] * n_chunks + chunk)
            sums = (
                load_lanes8(slot_attributions, row_offset)
                + load_lanes8(key_attributions, key_offset) * factors[row, 0]
            )
            for r in range(1, rank):
                sums = sums + load_lanes8(key_attributions, key_offset + 8 * r) * factors[row, r]
            store_lanes(slot_attributions, row_offset, sums)


@subroutine
def _flush_slot(
    rows: _Partition, level: int, slot: int, slot_attributions: Floats, out: Floats
) -> None:
    """Add the attributions in `slot` to `out`, which is indexed by row, and reset them to 0."""
    lane_values = slot_attributions[8 * (slot >> 3) * len(out) + (slot & 7) :]
    for row in rows.row_indices[level, : rows.n_rows[level]]:
        offset = np.uintp(8) * row
        out[row] += lane_values[offset]
        lane_values[offset] = 0.0
