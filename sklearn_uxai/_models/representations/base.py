"""The interface of a library-independent representation of a model."""

from typing import Any, Protocol, TypeAlias

from scipy import sparse

from sklearn_uxai._typing import Floats

# The input columns that a model uses, as (n_columns, n_rows). Some models keep sparse input sparse.
EncodedInput: TypeAlias = Floats | sparse.sparray


class Representation(Protocol):
    """Trees, coefficients, layers or support vectors, whose sums give a model's margins."""

    @property
    def family(self) -> str:
        """The prefix of the method names that results report, such as "tree"."""

    @property
    def is_faster_than_library(self) -> bool:
        """Whether it predicts masked rows faster than the model's library does."""

    @property
    def link(self) -> int:
        """The code of the link function, which maps the margins to the predictions."""

    @property
    def scale(self) -> float:
        """The factor that multiplies the sums to give the margins."""

    def encode_input(self, X: Any) -> EncodedInput:
        """Return the columns of `X` that the model uses, as (n_columns, n_rows)."""

    def compute_sums(self, encoded: EncodedInput) -> Floats:
        """Return the margins without scale or intercept, as (n_margins, n_rows)."""
