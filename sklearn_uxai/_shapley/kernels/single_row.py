"""Exact Shapley values of deep trees for one row, which does not repay forming classes.

`leaf_tables.py` defines failure masks. Here a player's bit is the depth of its first split on the
path. Each node lists the background rows that are compatible with the explained row there. Every
listed row sums, over the leaves below, the value for a feature in its mask. That sum goes to the
feature whose bit the row gained on entering the node, and likewise for the explained row's mask.
"""

from typing import NamedTuple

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
from sklearn_uxai._shapley.kernels.masks import compute_mask_weights, get_child_mask
from sklearn_uxai._typing import Floats, Indices

# A key is a 64-bit integer, with a bit for the branch and one for the sign.
MAX_DEPTH = 62
_MASK_WEIGHTS = compute_mask_weights(MAX_DEPTH)

# The state at one depth of the current path.
_LEVEL_DTYPE = np.dtype(
    [
        ("node", np.intp),
        ("next_branch", np.intp),
        ("player", np.intp),
        ("bit", np.intp),
        ("row_key", np.intp),
        ("n_listed", np.intp),
        ("row_sum", np.float64),
    ]
)
# A background row in a node's list.
_ENTRY_DTYPE = np.dtype(
    [
        ("row", np.uint32),
        ("parent_entry", np.uint32),
        ("key", np.intp),
        ("sum", np.float64),
    ]
)


class _Workspace(NamedTuple):
    """The inputs, and the current path."""

    row: Floats
    background: Floats  # (column, row)
    weights: Floats
    column_to_player: Indices
    player_to_bit: Indices  # -1 for a player that is not on the path
    levels: NDArray[np.void]  # (depth,)
    entries: NDArray[np.void]  # (depth, up to one for each background row)


def compute_single_row_values(
    trees: FlatTrees,
    tree_indices: Indices,
    node_values: Floats,
    column_to_player: Indices,
    row: Floats,
    background: Floats,
    weights: Floats,
) -> Floats:
    """Return the players' values, in a weighted sum over the (column, row) `background`."""
    out = np.zeros(column_to_player.max() + 1)
    level_count = trees.depth.max() + 1
    workspace = _Workspace(
        row=as_contiguous(row),
        background=as_contiguous(background),
        weights=as_contiguous(weights),
        column_to_player=column_to_player,
        player_to_bit=np.full(len(out), -1),
        levels=np.empty(level_count, _LEVEL_DTYPE),
        entries=np.empty((level_count, len(weights)), _ENTRY_DTYPE),
    )
    for tree_batch in split_tree_indices(trees, tree_indices, len(weights)):
        _traverse_trees(trees, tree_batch, as_contiguous(node_values), workspace, out)
    return out


@kernel
def _traverse_trees(
    trees: FlatTrees, tree_indices: Indices, node_values: Floats, workspace: _Workspace, out: Floats
) -> None:
    """Traverse each tree depth first, and skip the subtrees that list no background row."""
    levels = workspace.levels
    for tree in tree_indices:
        if trees.right[trees.roots[tree]] < 0:
            continue
        levels[0].node = trees.roots[tree]
        levels[0].row_key = 0
        levels[0].n_listed = len(workspace.weights)
        for i in range(len(workspace.weights)):
            workspace.entries[0, i].row = i
            workspace.entries[0, i].key = 0
        depth = np.intp(0)
        is_entering = True
        while depth >= 0:
            level = levels[np.uintp(depth)]
            if is_entering:
                _enter_split(trees, depth, workspace)
            is_entering = False
            if level.next_branch == 2:
                if level.bit == depth:
                    workspace.player_to_bit[level.player] = -1
                depth -= 1
                if depth >= 0:
                    _collect_child(depth, workspace, out)
                continue
            child = np.uintp(trees.right[level.node] if level.next_branch else level.node + 1)
            if trees.right[child] >= 0:
                is_entering = _list_child(depth, child, workspace) > 0
                depth += is_entering
            elif node_values[child]:
                _score_leaf(depth, node_values[child], workspace, out)
            level.next_branch += 1


@subroutine
def _enter_split(trees: FlatTrees, depth: int, workspace: _Workspace) -> None:
    """Enter the split at `depth`, and add each row's branch to its key."""
    level = workspace.levels[np.uintp(depth)]
    node = np.uintp(level.node)
    column = np.uintp(trees.column[node])
    player = np.uintp(workspace.column_to_player[column])
    known_bit = workspace.player_to_bit[player]
    level.player = player
    level.bit = depth if known_bit < 0 else known_bit
    workspace.player_to_bit[player] = level.bit
    level.next_branch = 0
    level.row_sum = 0.0
    split = get_split(trees, node)
    level.row_key += 1 - goes_left(split, workspace.row[column])
    values = workspace.background[column]
    entries = workspace.entries[np.uintp(depth)]
    for i in range(level.n_listed):
        entries[i].key += 1 - goes_left(split, values[entries[i].row])
        entries[i].sum = 0.0


@subroutine
def _list_child(depth: int, child: int, workspace: _Workspace) -> int:
    """List the compatible rows of the next child of the split at `depth`, and count them."""
    level = workspace.levels[np.uintp(depth)]
    branch = level.next_branch
    bit = level.bit
    row_mask = get_child_mask(level.row_key, branch, bit)
    entries = workspace.entries[np.uintp(depth)]
    child_entries = workspace.entries[np.uintp(depth + 1)]
    listed_count = np.uintp(0)
    for i in range(level.n_listed):
        mask = get_child_mask(entries[i].key, branch, bit)
        # To avoid a branch, an incompatible row is written too, and the next row overwrites it.
        child_entry = child_entries[listed_count]
        child_entry.row = entries[i].row
        child_entry.parent_entry = i
        child_entry.key = 2 * mask
        listed_count += np.uintp(mask & row_mask == 0)
    child_level = workspace.levels[np.uintp(depth + 1)]
    child_level.node = child
    child_level.row_key = 2 * row_mask
    child_level.n_listed = listed_count
    return int(listed_count)


@subroutine
def _score_leaf(depth: int, leaf_value: float, workspace: _Workspace, out: Floats) -> None:
    """Add the next child of the split at `depth`, which is a leaf, to the sums."""
    level = workspace.levels[np.uintp(depth)]
    branch = level.next_branch
    bit = level.bit
    row_mask = get_child_mask(level.row_key, branch, bit)
    q = np.uintp(count_bits(row_mask))
    entries = workspace.entries[np.uintp(depth)]
    player_value = 0.0
    row_sum = 0.0
    for i in range(level.n_listed):
        entry = entries[i]
        mask = get_child_mask(entry.key, branch, bit)
        p = np.uintp(count_bits(mask))
        value = workspace.weights[entry.row] * leaf_value * (mask & row_mask == 0)
        increment = value * _MASK_WEIGHTS[q, p]
        player_value += increment * (mask != entry.key >> 1)
        entry.sum += increment
        row_sum += value * _MASK_WEIGHTS[p, q]
    level.row_sum += row_sum
    out[level.player] += player_value - row_sum * (row_mask != level.row_key >> 1)


@subroutine
def _collect_child(depth: int, workspace: _Workspace, out: Floats) -> None:
    """Add the sums of the child that has been traversed to those of the split at `depth`."""
    level = workspace.levels[np.uintp(depth)]
    child_level = workspace.levels[np.uintp(depth + 1)]
    entries = workspace.entries[np.uintp(depth)]
    child_entries = workspace.entries[np.uintp(depth + 1)]
    player_value = 0.0
    for i in range(child_level.n_listed):
        child_entry = child_entries[i]
        entry = entries[child_entry.parent_entry]
        player_value += child_entry.sum * (child_entry.key >> 1 != entry.key >> 1)
        entry.sum += child_entry.sum
    level.row_sum += child_level.row_sum
    has_row_failed = child_level.row_key >> 1 != level.row_key >> 1
    out[level.player] += player_value - child_level.row_sum * has_row_failed
