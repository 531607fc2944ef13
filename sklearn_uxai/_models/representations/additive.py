"""The library-independent representation of a sum of functions of single columns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._typing import Floats


@dataclass(frozen=True, eq=False)
class AdditiveModel(LinearModel):
    """A model that is linear in its *basis functions*, each of which reads one input column.

    `columns` holds that column for each basis function, and may repeat. `evaluate_basis` maps the
    model's input to their (row, basis function) values. The linear kernels apply unchanged, but
    `coefficients` are not derivatives with respect to the input.
    """

    family = "additive"

    evaluate_basis: Callable[[Any], Floats] = field(kw_only=True)

    def encode_input(self, X: Any) -> Floats:
        """Return the values of the basis functions, as (n_columns, n_rows)."""
        return self.evaluate_basis(X).T
