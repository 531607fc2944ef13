"""Marginal contributions along permutations, for extracted models, without building masked rows.

A permutation starts from a background row, and each step adds one feature of the explained row.
A *draw* is an antithetic pair: permutation 2i, and its reverse 2i + 1. Each kernel writes the
change of the margins at every step, for a block of 64 permutations. `add_contributions` then
applies the link, and attributes each change of the output to the feature that the step adds.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, as_contiguous, kernel, subroutine
from sklearn_uxai._compiled.links import apply_link, precompute_softmax
from sklearn_uxai._compiled.losses import apply_loss
from sklearn_uxai._compiled.vectors import (
    append_bit_indices,
    compare_less,
    compute_minimum,
    load_lanes64,
    store_lanes,
)
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.trees import Edges, FlatTrees, mark_off_path
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._shapley.kernels.reduction import KernelInputs
from sklearn_uxai._typing import Floats, Indices, Mask

# The tree kernels store steps as int16, including a sentinel step after the last player.
MAX_TREE_PLAYERS = np.iinfo(np.int16).max - 1
# The permutations in a block: one for each lane of `load_lanes64`, and each bit of a bitmask.
_BLOCK_SIZE = 64
# Limits the (row, node) result of `mark_off_path` to 32 MiB.
_OFF_PATH_ENTRIES_PER_CHUNK = 2**25


class PermutationBatch(NamedTuple):
    """Draws, each of which is a permutation and its reverse from one background row."""

    background_rows: Indices  # (draw,)
    weights: Floats  # (draw,): multiplies the mean over the draw's two permutations
    order: NDArray[np.int32]  # (permutation, step): the feature that the step adds
    rank: NDArray[np.int32]  # (permutation, feature): the step that adds the feature


class PermutationBlock(NamedTuple):
    """The 64 permutations of one kernel call, restricted to the features that one model uses."""

    link: int
    curve: Floats
    targets: Indices  # (row, output)
    loss: int
    loss_shifts: Floats  # (row,)
    start_permutation: int  # the block's offset in the batch
    n_permutations: int  # the number of permutations, without those that pad the block
    background_rows: Indices  # (permutation,)
    weights: Floats  # (permutation,)
    order: Indices  # (step, permutation), as indices into `features`
    features: Indices
    # (margin, step, permutation): the background row's margin, each step's change, and a sentinel
    margin_deltas: Floats
    flat_margin_deltas: Floats  # a flat view of `margin_deltas`
    outputs: Floats  # a (step, permutation) buffer, flattened
    contributions: Floats  # (row, draw, output, feature)
    margins: Floats  # (margin, row, permutation, step); unless empty, replaces `contributions`


def split_permutation_batch(
    permutations: PermutationBatch,
    features: Indices,
    extracted: ExtractedModel[Representation],
    inputs: KernelInputs,
    contributions: Floats,
    margins: Floats,
) -> Iterator[PermutationBlock]:
    """Yield blocks that all write to `margins`, or to `contributions` if `margins` is empty."""
    order = np.argsort(permutations.rank[:, features], axis=1)
    shape = (extracted.n_margins, len(features) + 2, _BLOCK_SIZE)
    flat_margin_deltas = allocate_aligned_zeros(math.prod(shape))
    outputs = allocate_aligned_zeros(math.prod(shape[1:]))
    for start in range(0, len(order), _BLOCK_SIZE):
        raise_if_interrupted()
        indices = np.arange(start, start + _BLOCK_SIZE).clip(max=len(order) - 1)
        yield PermutationBlock(
            link=extracted.link,
            curve=extracted.curve,
            targets=inputs.targets,
            loss=inputs.loss,
            loss_shifts=inputs.loss_shifts,
            start_permutation=start,
            n_permutations=int(indices[-1]) + 1 - start,
            background_rows=permutations.background_rows[indices // 2],
            weights=permutations.weights[indices // 2] / 2,
            order=as_contiguous(order[indices].T),
            features=features,
            margin_deltas=flat_margin_deltas.reshape(shape),
            flat_margin_deltas=flat_margin_deltas,
            outputs=outputs,
            contributions=contributions,
            margins=margins,
        )


@subroutine
def add_contributions(block: PermutationBlock, row_index: int) -> None:
    """Add the marginal contributions of one row to `block.contributions`, or write its margins.

    A cumulative sum over the steps turns `block.margin_deltas` into margins, in place.
    """
    deltas = block.margin_deltas
    outputs = block.outputs
    for margin_index in range(len(deltas)):
        for step in range(1, deltas.shape[1]):
            for permutation in range(_BLOCK_SIZE):
                deltas[margin_index, step, permutation] += deltas[
                    margin_index, step - 1, permutation
                ]
    if block.margins.size:
        for margin_index in range(len(deltas)):
            for permutation in range(block.n_permutations):
                step_margins = block.margins[
                    margin_index, row_index, block.start_permutation + permutation
                ]
                for step in range(len(step_margins)):
                    step_margins[step] = deltas[margin_index, step, permutation]
        return
    margins = block.flat_margin_deltas
    n_margins = len(deltas)
    targets = block.targets[row_index]
    link = precompute_softmax(block.link, len(targets), margins, n_margins, len(outputs), outputs)
    for output_index, target in enumerate(targets):
        apply_link(link, block.curve, target, margins, n_margins, len(outputs), outputs)
        apply_loss(block.loss, block.loss_shifts, row_index, len(outputs), outputs)
        for permutation in range(block.n_permutations):
            draw = (block.start_permutation + permutation) // 2
            contributions = block.contributions[row_index, draw, output_index]
            for step in range(len(block.order)):
                flat_index = step * _BLOCK_SIZE + permutation
                feature = block.features[np.uintp(block.order[step, permutation])]
                contribution = outputs[flat_index + _BLOCK_SIZE] - outputs[flat_index]
                contributions[np.uintp(feature)] += block.weights[permutation] * contribution


@kernel
def evaluate_linear_permutations(
    terms: Floats, background_terms: Floats, background_margins: Floats, block: PermutationBlock
) -> None:
    """Evaluate `block` for a linear model, given its (row, margin, player) terms.

    A step changes a margin by the added player's term in the row, minus that in the background row.
    """
    n_rows, n_margins, n_players = terms.shape
    deltas = block.margin_deltas
    for row_index in range(n_rows):
        for margin_index in range(n_margins):
            for permutation in range(_BLOCK_SIZE):
                background_index = block.background_rows[permutation]
                present_terms = terms[row_index, margin_index]
                absent_terms = background_terms[background_index, margin_index]
                deltas[margin_index, 0, permutation] = background_margins[
                    background_index, margin_index
                ]
                for step in range(n_players):
                    player = np.uintp(block.order[step, permutation])
                    difference = present_terms[player] - absent_terms[player]
                    deltas[margin_index, step + 1, permutation] = difference
                deltas[margin_index, n_players + 1, permutation] = 0.0
        add_contributions(block, row_index)


class _TreeWorkspace(NamedTuple):
    """The splits and leaves of all trees, and buffers for a block's exit steps in one tree.

    Node indices are relative to the tree's root. A *slot* is a row of `exit_steps`, which is
    shared by a chain of nodes that ends in one leaf.
    """

    splits: NDArray[np.uint32]  # (split, 4): the node, its left and right child, and its player
    leaf_nodes: NDArray[np.uint32]  # (leaf,)
    leaf_offsets: Indices  # each tree's first leaf. A tree has one split fewer than it has leaves.
    roots: Indices
    node_to_slot: NDArray[np.uint32]
    exit_steps: NDArray[np.int16]  # (slot, permutation)
    slot_values: Floats  # the value of each slot's leaf
    slot_to_leaf: NDArray[np.uint32]
    reached_indices: NDArray[np.uint32]  # flat indices into `exit_steps`

    @classmethod
    def from_trees(cls, trees: FlatTrees, edges: Edges, n_players: int) -> "_TreeWorkspace":
        split_nodes = np.flatnonzero(edges.leaf < 0)
        node_counts = np.diff(trees.roots)
        relative_indices = np.arange(len(edges.leaf)) - trees.roots[:-1].repeat(node_counts)
        split_columns = (
            relative_indices[split_nodes],
            relative_indices[split_nodes + 1],
            relative_indices[trees.right[split_nodes]],
            edges.player[split_nodes + 1],
        )
        leaf_counts = node_counts // 2 + 1
        max_leaves = int(leaf_counts.max())
        return cls(
            splits=np.stack(split_columns, axis=1, dtype=np.uint32, casting="unsafe"),
            leaf_nodes=relative_indices[edges.leaf >= 0].astype(np.uint32),
            leaf_offsets=np.append(0, np.cumsum(leaf_counts)),
            roots=trees.roots,
            node_to_slot=np.zeros(2 * max_leaves, np.uint32),
            exit_steps=allocate_aligned_zeros((max_leaves, _BLOCK_SIZE), np.int16),
            slot_values=np.empty(max_leaves),
            slot_to_leaf=np.empty(max_leaves, np.uint32),
            reached_indices=np.empty(_BLOCK_SIZE * (min(max_leaves, n_players) + 1), np.uint32),
        )


def evaluate_tree_permutations(
    trees: FlatTrees,
    edges: Edges,
    intercept: Floats,
    rows: Floats,
    encode_background: Callable[[Indices], Floats],
    blocks: list[PermutationBlock],
) -> None:
    """Evaluate `blocks` for a sum of trees, given encoded (column, row) `rows`.

    A permutation's masked row is in a leaf for one interval of steps. It *enters* at the step that
    adds the last feature for which the background row fails a split on the path to the leaf. It
    *exits* at the step that adds the first feature for which the explained row fails one.
    """
    n_players = len(blocks[0].order)
    path_steps = allocate_aligned_zeros((int(edges.depth.max()) + 1, _BLOCK_SIZE), np.int16)
    entry_steps = allocate_aligned_zeros((len(edges.leaf_value), _BLOCK_SIZE), np.int16)
    rows_per_chunk = max(1, _OFF_PATH_ENTRIES_PER_CHUNK // len(edges.depth))
    workspace = _TreeWorkspace.from_trees(trees, edges, n_players)
    steps = np.arange(1, n_players + 1)[:, None]
    for start in range(0, rows.shape[1], rows_per_chunk):
        is_off_path = as_contiguous(mark_off_path(trees, rows[:, start : start + rows_per_chunk]).T)
        for block in blocks:
            raise_if_interrupted()
            # The last row keeps the sentinel step, at which the explained row's leaf is exited.
            player_steps = np.full((n_players + 1, _BLOCK_SIZE), n_players + 1, np.int16)
            np.put_along_axis(player_steps, block.order, steps, axis=0)
            is_background_off_path = mark_off_path(trees, encode_background(block.background_rows))
            _find_entry_steps(edges, is_background_off_path, player_steps, path_steps, entry_steps)
            _add_leaf_intervals(
                edges, intercept, is_off_path, player_steps, entry_steps, workspace, block, start
            )


@kernel
def _find_entry_steps(
    edges: Edges,
    is_off_path: Mask,
    player_steps: NDArray[np.int16],
    path_steps: NDArray[np.int16],
    entry_steps: NDArray[np.int16],
) -> None:
    """Write the step at which each permutation enters each leaf, as (leaf, permutation).

    `is_off_path` is (node, permutation), for the permutation's background row. `player_steps` is
    (player, permutation): the step that adds the player. `path_steps` is (depth, permutation): the
    running maximum of that step, over the failed splits on the path to the current node.
    """
    path_steps[0, :] = 0
    for node in range(len(edges.depth)):
        depth = edges.depth[node]
        player = edges.player[node]
        if depth:
            for permutation in range(_BLOCK_SIZE):
                step = player_steps[player, permutation] if is_off_path[node, permutation] else 0
                path_steps[depth, permutation] = max(path_steps[depth - 1, permutation], step)
        if edges.leaf[node] >= 0:
            offset = edges.leaf[node] * _BLOCK_SIZE
            store_lanes(entry_steps, offset, load_lanes64(path_steps, depth * _BLOCK_SIZE))


@kernel
def _add_leaf_intervals(
    edges: Edges,
    intercept: Floats,
    is_off_path: Mask,
    player_steps: NDArray[np.int16],
    entry_steps: NDArray[np.int16],
    workspace: _TreeWorkspace,
    block: PermutationBlock,
    start_row: int,
) -> None:
    """Build a difference array: add a leaf's value at its entry step, and subtract it at its exit.

    `is_off_path` is (row, node). Values are relative to the explained row's leaf, which no
    permutation exits.
    """
    sentinel_row = len(player_steps) - 1
    deltas = block.margin_deltas
    store_lanes(workspace.exit_steps, 0, load_lanes64(player_steps, sentinel_row * _BLOCK_SIZE))
    exit_steps = workspace.exit_steps
    slot_values = workspace.slot_values
    slot_to_leaf = workspace.slot_to_leaf
    for row_index in range(len(is_off_path)):
        for margin_index in range(len(intercept)):
            deltas[margin_index, :, :] = 0.0
            deltas[margin_index, 0, :] = intercept[margin_index]
        for tree in range(len(workspace.roots) - 1):
            n_reached = _find_reached_leaves(
                edges, tree, is_off_path[row_index], player_steps, entry_steps, workspace
            )
            row_leaf_value = slot_values[0]
            step_deltas = deltas[edges.leaf_margin[slot_to_leaf[0]]]
            for permutation in range(_BLOCK_SIZE):
                step_deltas[0, permutation] += row_leaf_value
            for flat_index in workspace.reached_indices[:n_reached]:
                slot = np.uintp(flat_index >> 6)  # quotient and remainder by _BLOCK_SIZE
                permutation = np.uintp(flat_index & 63)
                difference = slot_values[slot] - row_leaf_value
                entry_step = np.uint16(entry_steps[slot_to_leaf[slot], permutation])
                step_deltas[entry_step, permutation] += difference
                exit_step = np.uint16(exit_steps[slot, permutation])
                step_deltas[exit_step, permutation] -= difference
        add_contributions(block, start_row + row_index)


@subroutine
def _find_reached_leaves(
    edges: Edges,
    tree: int,
    is_off_path: Mask,
    player_steps: NDArray[np.int16],
    entry_steps: NDArray[np.int16],
    workspace: _TreeWorkspace,
) -> int:
    """List the (slot, permutation) pairs of `tree` whose entry step precedes their exit step.

    The child that the explained row takes has its parent's exit steps, so it inherits the parent's
    slot. The other child gets a new slot. Each slot therefore ends in one leaf, and slot 0 in the
    explained row's. Return the number of entries in `workspace.reached_indices`.
    """
    start_leaf = workspace.leaf_offsets[tree]
    stop_leaf = workspace.leaf_offsets[tree + 1]
    is_off_path = is_off_path[workspace.roots[tree] :]
    node_to_slot = workspace.node_to_slot
    splits = workspace.splits[start_leaf - tree :]
    for i in range(stop_leaf - start_leaf - 1):
        parent_slot = node_to_slot[splits[i, 0]]
        new_slot = i + 1
        new_exit_steps = compute_minimum(
            load_lanes64(workspace.exit_steps, parent_slot * _BLOCK_SIZE),
            load_lanes64(player_steps, splits[i, 3] * _BLOCK_SIZE),
        )
        store_lanes(workspace.exit_steps, new_slot * _BLOCK_SIZE, new_exit_steps)
        # A branchless swap of the children's slots, if the row goes right.
        swap_offset = (new_slot - parent_slot) * is_off_path[splits[i, 1]]
        node_to_slot[splits[i, 1]] = parent_slot + swap_offset
        node_to_slot[splits[i, 2]] = new_slot - swap_offset
    for leaf in range(np.uintp(start_leaf), np.uintp(stop_leaf)):
        slot = node_to_slot[workspace.leaf_nodes[leaf]]
        workspace.slot_to_leaf[slot] = leaf
        workspace.slot_values[slot] = edges.leaf_value[leaf]
    n_reached = 0
    for slot in range(1, stop_leaf - start_leaf):
        reached_bits = compare_less(
            load_lanes64(entry_steps, workspace.slot_to_leaf[np.uintp(slot)] * _BLOCK_SIZE),
            load_lanes64(workspace.exit_steps, slot * _BLOCK_SIZE),
        )
        n_reached = append_bit_indices(
            reached_bits, slot * _BLOCK_SIZE, workspace.reached_indices, n_reached
        )
    return n_reached
