"""Gives scikit-learn's interface to models that lack it, and that are never refitted."""

from collections.abc import Callable
from typing import Any, Self

from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags

from sklearn_uxai._tables import copy_if_mutable


class FixedModel(RegressorMixin, BaseEstimator):
    """Wraps a model whose outputs are treated as a regressor's. `library` names its adapter."""

    library: str | None = None

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags


class Function(FixedModel):
    """Wraps a function that maps rows to outputs."""

    model: Callable[[Any], Any]

    def predict(self, X: Any) -> NDArray[Any]:
        return self.model(copy_if_mutable(X))
