"""Converts a lookup table over the bins of several columns to a balanced tree."""

from collections.abc import Sequence

import numpy as np

from sklearn_uxai._models.representations.tree_assembly import Tree
from sklearn_uxai._typing import Floats, Indices


def build_lookup_tree(
    table: Floats, columns: Sequence[int], bin_starts: Sequence[Indices], output: int
) -> Tree:
    """Return a tree whose leaves are the cells of `table`, with equal adjacent cells merged.

    Axis k of `table` belongs to `columns[k]`, which holds integer codes. Index i on that axis
    covers the codes from `bin_starts[k][i]` up to the next start. A path splits on the axes in
    order, and `output` is the margin that the tree adds to.
    """
    cells = _find_leaf_cells(table)
    leaf_count = len(cells)
    # Each leaf after the first is separated from its predecessor on the first axis that differs.
    boundary_axes = np.append(-1, (cells[1:] != cells[:-1]).argmax(axis=1))
    node_count = 2 * leaf_count - 1
    left, right = np.full((2, node_count), -1)
    column = np.zeros(node_count, np.intp)
    threshold = np.zeros(node_count)
    value = np.append(np.zeros(leaf_count - 1), table[tuple(cells.T)])

    # Adjacent subtrees are joined in pairs. Indices are allocated downwards, so the root gets 0.
    first_leaves = np.arange(leaf_count)
    roots = np.arange(leaf_count - 1, node_count)
    free_count = leaf_count - 1
    for axis in reversed(range(table.ndim)):
        while (is_joinable := boundary_axes[first_leaves] == axis).any():
            positions = np.arange(len(roots))
            run_starts = np.maximum.accumulate(np.where(is_joinable, 0, positions))
            is_right = (positions - run_starts) % 2 == 1
            right_positions = np.flatnonzero(is_right)
            parents = np.arange(free_count - len(right_positions), free_count)
            free_count -= len(parents)
            left[parents] = roots[right_positions - 1]
            right[parents] = roots[right_positions]
            column[parents] = columns[axis]
            threshold[parents] = bin_starts[axis][cells[first_leaves[is_right], axis]] - 0.5
            roots[right_positions - 1] = parents
            roots = roots[~is_right]
            first_leaves = first_leaves[~is_right]
    return Tree(left, right, column, threshold, np.zeros(node_count, bool), value, {}, output)


def _find_leaf_cells(table: Floats) -> Indices:
    """Return the (leaf, axis) indices of the cells at which a leaf starts, in row-major order."""
    is_leaf_start = np.ones(table.shape, bool)
    for axis in range(table.ndim):
        later_axes = tuple(range(axis + 1, table.ndim))
        differs = (np.diff(table, axis=axis) != 0).any(axis=later_axes, keepdims=True)
        is_leaf_start[(*[slice(None)] * axis, slice(1, None))] &= differs
    return np.argwhere(is_leaf_start)
