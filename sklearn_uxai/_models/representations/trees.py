"""The library-independent representation of a tree model, and the routing of rows through it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, as_contiguous, kernel, subroutine
from sklearn_uxai._compiled.vectors import (
    compare_greater,
    compare_less_equal,
    create_low_mask,
    fill_bytes64,
    find_lowest_bit,
    load_lanes64,
    store_lanes,
)
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._typing import Floats, Indices, Mask

# The rows that are routed together: one for each lane of `load_lanes64`, and each bit of a bitmask.
_BLOCK_SIZE = 64
# Bounds nodes times rows, and so the time of one kernel call, because Ctrl-C waits for the call.
_NODE_ROWS_PER_CALL = 40_000_000

# Maps a model's input, and the indices of the columns that it splits on, to the (row, column)
# numbers that it compares with its thresholds.
ColumnSelector = Callable[[Any, Indices], NDArray[Any]]
# A node's threshold, whether missing values go left, and its category table (empty if numeric).
Split = tuple[float, bool, Mask]


class FlatTrees(NamedTuple):
    """The nodes of all trees in one set of arrays, in preorder: node i's left child is i + 1."""

    roots: Indices  # (n_trees + 1,): the last entry is the number of nodes
    outputs: Indices  # (n_trees,): the margin that each tree adds to
    right: NDArray[np.int32]  # the right child, or -1 at a leaf
    depth: NDArray[np.int32]
    column: NDArray[np.int32]
    threshold: Floats
    is_missing_left: Mask  # whether missing values go left
    category_offsets: Indices  # (n_nodes + 1,): the start of each node's table in the next array
    is_category_left: Mask  # the concatenated tables of the category codes that go left


class _BlockWorkspace(NamedTuple):
    """The buffers for routing a block of rows through one tree."""

    stack: NDArray[np.int64]  # the right children that remain to be visited, each with its bitmask
    leaves: NDArray[np.uintp]  # the leaves that some row reaches
    row_to_leaf: NDArray[np.uint8]  # indices into `leaves`


@dataclass(frozen=True, eq=False)
class TreeModel:
    """A model whose output is `link(scale * (sum of leaves + intercept))`.

    `values` is (n_nodes, width). The width is 1, unless each leaf holds several outputs, such as
    all class probabilities. `columns` are the indices of the input columns that are split on.
    """

    family = "tree"
    is_faster_than_library = False

    trees: FlatTrees
    values: Floats
    columns: Indices
    select_columns: ColumnSelector
    link: int
    scale: float

    @cached_property
    def n_margins(self) -> int:
        """The number of margins of each row."""
        return max(self.values.shape[1], int(self.trees.outputs.max()) + 1)

    @cached_property
    def max_depth(self) -> int:
        """The depth of the deepest leaf."""
        return int(self.trees.depth.max())

    @property
    def max_abs_leaf_value(self) -> float:
        """The largest absolute value of any leaf."""
        return float(np.abs(self.values[self.trees.right < 0]).max())

    def encode_input(self, X: Any) -> Floats:
        """Return the encoded input, as (n_columns, n_rows)."""
        return as_contiguous(self.select_columns(X, self.columns).T, np.float64)

    def compute_sums(self, encoded: Floats) -> Floats:
        """Return the margins without scale or intercept, as (n_margins, n_rows)."""
        if encoded.shape[1] == 1:
            row_sums = np.zeros(self.n_margins)
            _add_row_leaves(self.trees, self.values, as_contiguous(encoded[:, 0]), row_sums)
            return row_sums[:, None]
        blocks = _split_into_blocks(encoded)
        sums = np.zeros((len(blocks), self.n_margins, _BLOCK_SIZE))
        workspace = _BlockWorkspace(
            stack=np.empty((self.max_depth + 1, 2), np.int64),
            leaves=np.empty(_BLOCK_SIZE, np.uintp),
            row_to_leaf=np.empty(_BLOCK_SIZE, np.uint8),
        )
        _add_leaf_values(self.trees, self.values, blocks, encoded.shape[1], workspace, sums)
        return sums.transpose(1, 0, 2).reshape(self.n_margins, -1)[:, : encoded.shape[1]]


def split_tree_indices(
    trees: FlatTrees, tree_indices: Indices, row_count: int
) -> Iterator[Indices]:
    """Yield the trees of each kernel call on `row_count` rows, unless the job is interrupted."""
    call_count = min(len(tree_indices), len(trees.right) * row_count // _NODE_ROWS_PER_CALL) + 1
    for indices in np.array_split(tree_indices, call_count) if call_count > 1 else [tree_indices]:
        raise_if_interrupted()
        yield indices


@subroutine
def get_split(trees: FlatTrees, node: int) -> Split:
    """Return the split of `node` for `goes_left`, so that a loop over rows loads it only once."""
    table = trees.is_category_left[trees.category_offsets[node] : trees.category_offsets[node + 1]]
    return trees.threshold[node], trees.is_missing_left[node], table


@subroutine
def goes_left(split: Split, value: float) -> bool:
    """Return whether `split` sends `value` to the left child."""
    threshold, is_missing_left, table = split
    if len(table) == 0:
        return not value > threshold if is_missing_left else value <= threshold
    if np.isnan(value):
        return is_missing_left
    default_index = len(table) - 1  # for the codes that are not in the table
    return table[int(value) if 0 <= value < default_index else default_index]


def _split_into_blocks(encoded: Floats) -> Floats:
    """Return the rows as (block, column, row), with the last block padded with zeros."""
    n_columns, n_rows = encoded.shape
    n_full_blocks, n_remaining_rows = divmod(n_rows, _BLOCK_SIZE)
    n_blocks = n_full_blocks + 1 if n_remaining_rows else n_full_blocks
    stop = _BLOCK_SIZE * n_full_blocks
    blocks = allocate_aligned_zeros((n_blocks, n_columns, _BLOCK_SIZE))
    full_blocks = encoded[:, :stop].reshape(n_columns, n_full_blocks, _BLOCK_SIZE)
    blocks[:n_full_blocks] = full_blocks.transpose(1, 0, 2)
    blocks[n_full_blocks:, :, :n_remaining_rows] = encoded[:, stop:]
    return blocks


@subroutine
def _route_block(trees: FlatTrees, node: int, block: Floats, row_bits: int) -> int:
    """Return the bitmask of those `row_bits` of `block` for which `goes_left` is true at `node`."""
    split = get_split(trees, node)
    column = trees.column[node]
    threshold, is_missing_left, table = split
    if len(table) == 0:
        column_values = load_lanes64(block, _BLOCK_SIZE * column)
        return row_bits & (
            ~compare_greater(column_values, threshold)
            if is_missing_left
            else compare_less_equal(column_values, threshold)
        )
    left_bits = np.int64(0)
    while row_bits:
        row_index = np.intp(find_lowest_bit(row_bits))
        row_bits &= row_bits - 1
        left_bits |= np.int64(goes_left(split, block[column, row_index])) << row_index
    return int(left_bits)


@kernel
def _add_row_leaves(trees: FlatTrees, values: Floats, row: Floats, sums: Floats) -> None:
    """Follow a single row to its leaf in each tree, for which a block would be mostly padding."""
    for tree in range(len(trees.outputs)):
        node = trees.roots[tree]
        while trees.right[node] >= 0:
            is_left = goes_left(get_split(trees, node), row[trees.column[node]])
            node = node + 1 if is_left else trees.right[node]
        for output_index in range(values.shape[1]):
            sums[trees.outputs[tree] + output_index] += values[node, output_index]


@kernel
def _add_leaf_values(
    trees: FlatTrees,
    values: Floats,
    blocks: Floats,
    n_rows: int,
    workspace: _BlockWorkspace,
    sums: Floats,
) -> None:
    """Add the leaves of the (block, column, row) `blocks` to the (block, margin, row) `sums`."""
    for tree in range(len(trees.outputs)):
        for block_index in range(len(blocks)):
            row_bits = create_low_mask(n_rows - _BLOCK_SIZE * block_index)
            _find_block_leaves(trees, tree, blocks[block_index], row_bits, workspace)
            for output_index in range(values.shape[1]):
                row_sums = sums[block_index, trees.outputs[tree] + output_index]
                for i in range(_BLOCK_SIZE):
                    row_sums[i] += values[workspace.leaves[workspace.row_to_leaf[i]], output_index]


@subroutine
def _find_block_leaves(
    trees: FlatTrees, tree: int, block: Floats, row_bits: int, workspace: _BlockWorkspace
) -> None:
    """Traverse a tree depth first, with a bitmask of the rows that reach each node."""
    stack = workspace.stack
    stack[0, 0] = trees.roots[tree]
    stack[0, 1] = row_bits
    stack_size = 1
    leaf_count = 0
    row_to_leaf = fill_bytes64(0, 0)
    while stack_size:
        stack_size -= 1
        node = stack[stack_size, 0]
        row_bits = stack[stack_size, 1]
        while trees.right[node] >= 0:
            left_bits = _route_block(trees, node, block, row_bits)
            # A branchless push, which takes effect only if rows go to both children.
            stack[stack_size, 0] = trees.right[node]
            stack[stack_size, 1] = row_bits & ~left_bits
            stack_size += (left_bits != 0) & (left_bits != row_bits)
            node, row_bits = (node + 1, left_bits) if left_bits else (trees.right[node], row_bits)
        row_to_leaf = row_to_leaf + fill_bytes64(row_bits, leaf_count)
        workspace.leaves[leaf_count] = node
        leaf_count += 1
    store_lanes(workspace.row_to_leaf, 0, row_to_leaf)


class Edges(NamedTuple):
    """Trees with scalar leaves, described by each node's edge to its parent, and by each leaf."""

    parent: Indices  # (node,): a root is its own parent
    depth: NDArray[np.int32]  # (node,)
    player: Indices  # (node,): the player that the parent splits on
    leaf: Indices  # (node,): the node's index among the leaves, or -1
    leaf_value: Floats  # (leaf,)
    leaf_tree: NDArray[np.uint32]  # (leaf,)
    leaf_margin: NDArray[np.uint32]  # (leaf,)


def compute_edges(model: TreeModel, column_to_player: Indices, scale: float) -> Edges:
    """Return the edges and leaves of `model`, with the leaf values multiplied by `scale`."""
    trees = model.trees
    is_leaf = trees.right < 0
    parent = np.arange(len(is_leaf))
    split_nodes = np.flatnonzero(~is_leaf)
    parent[split_nodes + 1] = split_nodes
    parent[trees.right[split_nodes]] = split_nodes
    leaf_tree = np.repeat(np.arange(len(trees.outputs)), np.diff(trees.roots))[is_leaf]
    return Edges(
        parent=parent,
        depth=trees.depth,
        player=column_to_player[trees.column[parent]],
        leaf=np.where(is_leaf, np.cumsum(is_leaf) - 1, -1),
        leaf_value=scale * model.values[is_leaf, 0],
        leaf_tree=leaf_tree.astype(np.uint32),
        leaf_margin=trees.outputs[leaf_tree].astype(np.uint32),
    )


def mark_off_path(trees: FlatTrees, encoded: Floats) -> Mask:
    """Return an (n_nodes, n_rows) mask of where a node's parent sends the row to the sibling."""
    is_off_path = np.zeros((len(trees.right), encoded.shape[1]), bool)
    _mark_off_path(trees, as_contiguous(encoded), is_off_path)
    return is_off_path


@kernel
def _mark_off_path(trees: FlatTrees, encoded: Floats, is_off_path: Mask) -> None:
    """Evaluate every split for every row, whether or not the row reaches that split."""
    for node in range(len(trees.right)):
        if trees.right[node] >= 0:
            split = get_split(trees, node)
            column_values = encoded[trees.column[node]]
            # A row that goes right is off the path to the left child, and vice versa.
            is_right = is_off_path[node + 1]
            is_left = is_off_path[trees.right[node]]
            threshold, is_missing_left, table = split
            # Only one of these two loops runs. The numeric one is separate so that it vectorizes.
            for row_index in range(len(column_values) if len(table) else 0):
                is_left[row_index] = goes_left(split, column_values[row_index])
            for row_index in range(0 if len(table) else len(column_values)):
                value = column_values[row_index]
                is_left[row_index] = (value <= threshold) | (is_missing_left & np.isnan(value))
            for row_index in range(len(column_values)):
                is_right[row_index] = not is_left[row_index]
