"""Assembles the trees that an adapter extracts into one `TreeModel`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.utils import gen_batches

from sklearn_uxai._compiled.kernel import kernel
from sklearn_uxai._models.representations.trees import ColumnSelector, FlatTrees, TreeModel
from sklearn_uxai._typing import Floats, Indices, Mask


class Tree(NamedTuple):
    """One extracted tree, as its library's arrays or lists of nodes, with the root at index 0.

    A row goes left if its value is at most `threshold`, and a NaN if `is_missing_left` is true.
    `categories` maps each categorical node to a table of the codes that go left, whose last entry
    applies to every other code. Leaves have a negative `left`.
    """

    left: Any
    right: Any
    column: Any
    threshold: Any
    is_missing_left: Any
    value: Any
    categories: dict[Any, Mask]
    output: int = 0


# The dtypes of the first six fields of `Tree`. They are fixed so that the kernel compiles once.
_FIELD_DTYPES: tuple[DTypeLike, ...] = (np.intp, np.intp, np.intp, np.float64, np.bool_, np.float64)
# Trees are concatenated for the kernel in chunks of about this size, which bounds that copy.
_NODES_PER_CHUNK = 2**13


def assemble_trees(
    trees: Sequence[Tree],
    select_columns: ColumnSelector,
    link: int,
    scale: float = 1.0,
    leaf_multiplier: float = 1.0,
) -> TreeModel:
    """Concatenate `trees`, dropping unreachable nodes and the columns that no split uses.

    Every leaf value is multiplied by `leaf_multiplier`.
    """
    node_counts = [len(tree.left) for tree in trees]
    capacity = sum(node_counts)
    flat_trees = FlatTrees(
        roots=np.zeros(len(trees) + 1, np.intp),
        outputs=np.array([tree.output for tree in trees], np.intp),
        right=np.empty(capacity, np.int32),
        depth=np.empty(capacity, np.int32),
        column=np.empty(capacity, np.int32),
        threshold=np.empty(capacity),
        is_missing_left=np.empty(capacity, bool),
        category_offsets=np.zeros(capacity + 1, np.intp),
        is_category_left=np.empty(0, bool),
    )
    values = np.empty((capacity, np.size(trees[0].value[0])))
    node_bounds = np.cumsum([0, *node_counts])
    stack = np.empty((max(node_counts) + 2, 3), np.intp)
    flat_indices = np.full(capacity, -1, np.intp)
    for chunk in gen_batches(len(trees), _NODES_PER_CHUNK // max(node_counts) + 1):
        node_arrays = [
            np.concatenate(field, dtype=dtype, casting="unsafe").ravel()
            for field, dtype in zip(zip(*trees[chunk], strict=True), _FIELD_DTYPES, strict=False)
        ]
        start = node_bounds[chunk.start]
        _copy_trees(
            *node_arrays,
            node_bounds[chunk.start : chunk.stop + 1] - start,
            flat_trees._replace(roots=flat_trees.roots[chunk.start :]),
            values,
            stack,
            flat_indices[start:],
        )
    category_tables = {
        flat_index: table
        for tree, start in zip(trees, node_bounds.tolist(), strict=False)
        for node, table in tree.categories.items()
        if (flat_index := flat_indices.item(start + node)) >= 0  # otherwise it is unreachable
    }

    n_nodes = flat_trees.roots[-1]
    shifted_columns = flat_trees.column[:n_nodes]  # 1-based, with 0 at the leaves
    is_used = np.bincount(shifted_columns, minlength=2)[1:] > 0
    if not is_used.any():  # the kernels need a column, even if every tree is a single leaf
        is_used[0] = True
    column_mapping = np.append(0, np.cumsum(is_used) - 1).astype(np.int32)
    offsets = flat_trees.category_offsets
    if category_tables:
        offsets[np.add(list(category_tables), 1)] = [len(x) for x in category_tables.values()]
        np.cumsum(offsets, out=offsets)
    sorted_tables = [category_tables[node] for node in sorted(category_tables)]
    flat_trees = flat_trees._replace(
        right=flat_trees.right[:n_nodes],
        depth=flat_trees.depth[:n_nodes],
        threshold=flat_trees.threshold[:n_nodes],
        is_missing_left=flat_trees.is_missing_left[:n_nodes],
        category_offsets=offsets[: n_nodes + 1],
        column=column_mapping.take(shifted_columns),
        is_category_left=np.concatenate([flat_trees.is_category_left, *sorted_tables]),
    )
    values = values[:n_nodes]
    values *= leaf_multiplier
    return TreeModel(flat_trees, values, np.flatnonzero(is_used), select_columns, link, scale)


def concatenate_tree_models(models: Sequence[TreeModel]) -> TreeModel:
    """Combine models of one margin each into one model. Each keeps its columns and its encoding."""
    node_offsets = np.cumsum([0, *(len(model.values) for model in models)])
    column_offsets = np.cumsum([0, *(len(model.columns) for model in models)])
    table_offsets = np.cumsum([0, *(len(model.trees.is_category_left) for model in models)])
    shifted_trees = []
    for i, model in enumerate(models):
        trees = model.trees
        start = 0 if i == 0 else 1  # a later model's first offset repeats the previous model's last
        shifted_trees.append(
            trees._replace(
                roots=trees.roots[start:] + node_offsets[i],
                outputs=trees.outputs + i,
                right=np.where(trees.right < 0, -1, trees.right + int(node_offsets[i])),
                column=trees.column + int(column_offsets[i]),
                category_offsets=trees.category_offsets[start:] + table_offsets[i],
            )
        )
    return replace(
        models[0],
        trees=FlatTrees(*map(np.concatenate, zip(*shifted_trees, strict=True))),
        values=np.concatenate([model.values for model in models]),
        columns=np.concatenate([model.columns for model in models]),
        select_columns=lambda X, _: np.concatenate([model.encode_input(X) for model in models]).T,
    )


def unpack_bitset(words: ArrayLike) -> Mask:
    """Convert a bitset of the categories that go left, in 32-bit `words`, to a category table.

    The table's last entry is False, so that all other codes go right.
    """
    bits = np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little")
    return np.frombuffer(bits.tobytes().rstrip(b"\0") + b"\0", bool)


@kernel
def _copy_trees(
    left: Indices,
    right: Indices,
    column: Indices,
    threshold: Floats,
    is_missing_left: Mask,
    value: Floats,
    node_bounds: Indices,
    flat_trees: FlatTrees,
    flat_values: Floats,
    stack: Indices,
    flat_indices: Indices,
) -> None:
    """Copy trees to `flat_trees` in preorder, and write each node's new index to `flat_indices`.

    `left` and `right` count from each tree's entry in `node_bounds`. The copied columns are
    1-based, with 0 at the leaves. A row of `stack` holds a node, its depth, and its parent's new
    index if it is a right child, or else -1.
    """
    width = flat_values.shape[1]
    for tree_index in range(len(node_bounds) - 1):
        flat_index = flat_trees.roots[tree_index]
        stack[0, 0] = 0
        stack[0, 1] = 0
        stack[0, 2] = -1
        stack_size = 1
        while stack_size:
            stack_size -= 1
            node = node_bounds[tree_index] + stack[stack_size, 0]
            depth = stack[stack_size, 1]
            parent = stack[stack_size, 2]
            is_split = left[node] >= 0
            flat_indices[node] = flat_index
            flat_trees.depth[flat_index] = depth
            flat_trees.right[flat_index] = -1
            flat_trees.column[flat_index] = (column[node] + 1) * is_split
            flat_trees.threshold[flat_index] = threshold[node]
            flat_trees.is_missing_left[flat_index] = is_missing_left[node]
            for output_index in range(width):
                flat_values[flat_index, output_index] = value[node * width + output_index]
            if parent >= 0:
                flat_trees.right[parent] = flat_index
            # A branchless push of both children, which takes effect only at a split.
            stack[stack_size, 0] = right[node]
            stack[stack_size, 1] = depth + 1
            stack[stack_size, 2] = flat_index
            stack[stack_size + 1, 0] = left[node]
            stack[stack_size + 1, 1] = depth + 1
            stack[stack_size + 1, 2] = -1
            stack_size += 2 * is_split
            flat_index += 1
        flat_trees.roots[tree_index + 1] = flat_index
