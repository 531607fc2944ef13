"""The library-independent representation of a kernel machine with a Gaussian (RBF) kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sklearn_uxai._compiled.kernel import as_contiguous, kernel
from sklearn_uxai._compiled.links import IDENTITY, exp
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._tables.profile import get_all_columns
from sklearn_uxai._typing import Floats, Indices

# Keeps a block of the kernel matrix, of about 1 MiB, in the CPU cache.
_ENTRIES_PER_BLOCK = 2**17
# Keeps the matrix products efficient when there are many support vectors.
_MIN_ROWS_PER_BLOCK = 16


@dataclass(frozen=True, eq=False)
class RBFModel:
    """A model whose margin is `weights @ exp(-|vectors - x|**2) + intercept`, for encoded x."""

    family = "svm"
    is_faster_than_library = True
    link = IDENTITY
    scale = 1.0

    vectors: Floats  # (vector, column), encoded
    weights: Floats  # (n_margins, vector)
    center: Floats  # subtracted from the input, to avoid catastrophic cancellation
    column_scales: Floats  # sqrt(gamma), which multiplies the centered columns

    @classmethod
    def from_support_vectors(
        cls, vectors: ArrayLike, weights: ArrayLike, gamma: ArrayLike
    ) -> "RBFModel":
        """Represent the kernel `exp(-gamma * distance**2)`, with a scalar or per-column `gamma`."""
        vectors = np.asarray(vectors, np.float64)
        column_scales = np.sqrt(gamma, dtype=np.float64)
        center = vectors.mean(axis=0)
        return cls(
            (vectors - center) * column_scales,
            np.asarray(weights, np.float64),
            center,
            column_scales,
        )

    @property
    def columns(self) -> Indices:
        """The indices of the input columns that the model uses, which are all of them."""
        return np.arange(len(self.center))

    @cached_property
    def _vector_operands(self) -> tuple[Floats, Floats]:
        """`2 * v` and `-|v|**2`, for the expansion `-|x - v|**2 = 2 * x @ v - |x|**2 - |v|**2`."""
        return as_contiguous(2 * self.vectors.T), -np.square(self.vectors).sum(axis=1)

    def encode_input(self, X: Any) -> Floats:
        """Return the centered and scaled input, as (n_columns, n_rows)."""
        return ((get_all_columns(X).T - self.center) * self.column_scales).T

    def iter_similarities(self, encoded: Floats) -> Iterator[Floats]:
        """Yield the (row, vector) kernel matrix, in blocks of rows that fit in the CPU cache."""
        doubled_vectors, vector_terms = self._vector_operands
        rows_per_block = _ENTRIES_PER_BLOCK // len(self.vectors) + _MIN_ROWS_PER_BLOCK
        for rows in np.split(encoded.T, range(rows_per_block, encoded.shape[1], rows_per_block)):
            raise_if_interrupted()
            products = rows @ doubled_vectors
            _exponentiate_products(products, -np.square(rows).sum(axis=1), vector_terms)
            yield products

    def compute_sums(self, encoded: Floats) -> Floats:
        """Return the margins without their intercept, as (n_margins, n_rows)."""
        return np.concatenate(
            [block @ self.weights.T for block in self.iter_similarities(encoded)]
        ).T


@kernel
def _exponentiate_products(products: Floats, row_terms: Floats, vector_terms: Floats) -> None:
    """Replace `products[i, j]` with `exp(products[i, j] + row_terms[i] + vector_terms[j])`."""
    for row_index in range(len(products)):
        row_products = products[row_index]
        for j in range(len(row_products)):
            row_products[j] = exp(row_products[j] + row_terms[row_index] + vector_terms[j])
