"""Calls a skorch net on arrays and data frames, and as a differentiable function."""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from sklearn.base import is_classifier

from sklearn_uxai._models.fixed import FixedModel
from sklearn_uxai._models.skorch.heads import get_default_head
from sklearn_uxai._tables import as_table

T = TypeVar("T")

# The methods that skorch calls to predict. A net that overrides one is evaluated as a black box.
_PREDICTION_METHODS = (
    "predict_proba",
    "forward_iter",
    "get_dataset",
    "get_iterator",
    "evaluation_step",
    "infer",
    "_get_predict_nonlinearity",
)


class BareModule(FixedModel):
    """A torch module, with those attributes of a skorch regressor that this package uses."""

    library = "skorch"
    predict_nonlinearity = None

    @cached_property
    def module_(self) -> Any:
        """A copy of the module, since predicting switches it to evaluation mode."""
        return copy_module(self.model)

    @property
    def device(self) -> Any:
        return next((parameter.device for parameter in self.module_.parameters()), "cpu")

    def check_is_fitted(self) -> None:
        pass

    def _get_predict_nonlinearity(self) -> Callable[[Any], Any]:
        return lambda outputs: outputs

    def predict(self, X: Any) -> NDArray[Any]:
        raise TypeError(
            f"A torch module takes an array of numbers, got X of type {type(X).__name__}. "
            "Encode the columns first."
        )


def as_network_input(X: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Return a copy of X as an array of `dtype`."""
    values = X if isinstance(X, np.ndarray) or np.ndim(X) > 2 else as_table(X).get_display_values()
    try:
        return np.array(values, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"X must be numeric for a network ({error}). Encode the columns in a Pipeline."
        ) from None


def call_with_input(function: Callable[[Any], T], X: Any, dtype: type) -> T:
    """Call `function` on each conversion of X until one succeeds, or raise the first error."""
    errors = []
    for convert_input in _iter_input_converters(X, dtype):
        try:
            return function(convert_input())
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _iter_input_converters(X: Any, dtype: type) -> Iterator[Callable[[], Any]]:
    """Yield functions that return X as floats, as integers and unchanged.

    Most modules take floats. An embedding takes integers, and some modules take columns by name.
    """

    def convert_to_integers() -> NDArray[np.int64]:
        values = as_network_input(X, np.float64)
        is_integer = values % 1 == 0
        if not is_integer.all():
            raise ValueError(f"X must contain only integers, got {values[~is_integer][0]}.")
        return as_network_input(X, np.int64)

    yield lambda: as_network_input(X, dtype)
    yield convert_to_integers
    if not isinstance(X, np.ndarray):
        yield lambda: X


def get_input_dtype(module: Any) -> type:
    """Return the NumPy float type that matches a module's parameters."""
    torch = sys.modules["torch"]
    is_double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    return np.float64 if is_double else np.float32


def copy_module(module: Any) -> Any:
    """Return a trainable copy. A plain deep copy of a TorchScript module cannot be trained."""
    with sys.modules["torch"].no_grad():
        copied_module = deepcopy(module)
    for parameter, original in zip(copied_module.parameters(), module.parameters(), strict=True):
        parameter.requires_grad = original.requires_grad
    return copied_module


def uses_library_predict(net: Any) -> bool:
    """Return whether a net's predictions depend only on its module and its nonlinearity."""
    if isinstance(net, BareModule):
        return True
    torch = sys.modules["torch"]
    skorch = sys.modules["skorch"]
    method_names = _PREDICTION_METHODS if is_classifier(net) else ("predict", *_PREDICTION_METHODS)
    methods = (getattr(net, name, None) for name in method_names)
    module_names = (getattr(method, "__module__", None) or "" for method in methods)
    return (
        all(module_name.startswith("skorch.") for module_name in module_names)
        and net.dataset is skorch.dataset.Dataset
        and net.iterator_valid is torch.utils.data.DataLoader
        and "collate_fn" not in net.get_params_for("iterator_valid")
    )


def compute_torch_outputs(net: Any, module: Any, rows: Any, raw: bool) -> Any:
    """Return a net's (row, class) outputs for a tensor, with `module` in place of its module.

    The net must satisfy `uses_library_predict`.
    """
    torch = sys.modules["torch"]
    nonlinearity = net._get_predict_nonlinearity()
    outputs = get_default_head(module(rows))
    if not is_classifier(net):
        return (outputs if raw else nonlinearity(outputs)).reshape(len(rows), -1)
    if outputs.ndim == 2 and outputs.shape[1] == 1:
        outputs = outputs[:, 0]
    is_logits = isinstance(net.criterion_, torch.nn.CrossEntropyLoss | torch.nn.BCEWithLogitsLoss)
    if not raw:
        return nonlinearity(outputs)
    if not is_logits:
        probabilities = nonlinearity(outputs)
        outputs = probabilities.log() if probabilities.shape[1] == 2 else probabilities.logit()
    if outputs.ndim == 2 and outputs.shape[1] > 2:
        return outputs
    margins = outputs if outputs.ndim == 1 else outputs[:, 1] - outputs[:, 0]
    return torch.stack([-margins, margins], dim=1)
