"""The library-independent representation of a linear model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from sklearn_uxai._models.representations.base import EncodedInput
from sklearn_uxai._tables.profile import get_numeric_columns
from sklearn_uxai._typing import Floats, Indices


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A model whose output is `link(coefficients @ x + intercept)`."""

    family = "linear"
    is_faster_than_library = False

    coefficients: Floats  # (n_margins, n_columns), without all-zero columns
    columns: Indices  # the input column of each column of `coefficients`
    link: int
    scale: float = 1.0

    @classmethod
    def from_coefficients(cls, coefficients: Any, link: int) -> Self:
        """Keep the nonzero columns of a vector or a matrix of coefficients, which may be sparse."""
        if sparse.issparse(coefficients):
            coefficients = coefficients.toarray()
        coefficients = np.atleast_2d(coefficients).astype(np.float64)
        columns = np.flatnonzero(coefficients.any(axis=0)) if coefficients.any() else np.arange(1)
        return cls(coefficients[:, columns], columns, link)

    def encode_input(self, X: Any) -> EncodedInput:
        """Return `columns` of `X`, as (n_columns, n_rows). Sparse input stays sparse."""
        if sparse.issparse(X):
            return sparse.csr_array(X, dtype=np.float64)[:, self.columns].T
        return get_numeric_columns(X, self.columns).T

    def compute_sums(self, encoded: EncodedInput) -> Floats:
        """Return the margins without their intercept, as (n_margins, n_rows)."""
        return self.coefficients @ encoded
