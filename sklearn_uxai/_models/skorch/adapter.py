"""The adapter for skorch's nets."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from sklearn_uxai._models.adapter import Adapter, GradientSource, compute_log_odds
from sklearn_uxai._models.fixed import FixedModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.size_params import SizeParam
from sklearn_uxai._models.skorch import callbacks, calls, dense, training
from sklearn_uxai._models.skorch.autograd import AutogradGradients
from sklearn_uxai._runtime.randomness import seed_global_generators

# Bounds the memory that the activations of one forward pass need.
_ROWS_PER_CHUNK = 4096
# Class probabilities must sum to 1 within this tolerance, which allows for float32 rounding.
_PROBABILITY_SUM_TOLERANCE = 1e-3


class TorchAdapter(Adapter):
    """torch's modules, which it wraps so that `SkorchAdapter` can handle them."""

    def wrap_model(self, model: Any) -> FixedModel:
        return calls.BareModule(model)


class SkorchAdapter(Adapter):
    """skorch's nets, which take one type of array and have no seed parameter."""

    is_network = True

    def clone(self, model: Any) -> Any:
        is_net = hasattr(model, "module")  # a callback has this adapter too
        return training.clone_network(model) if is_net else super().clone(model)

    def get_refit_params(self, model: Any) -> dict[str, Any]:
        # The module holds trained weights, and skorch keeps the optimizer between such fits.
        return {"warm_start": False, "max_epochs": max(model.max_epochs, len(model.history or []))}

    def get_size_params(self, model: Any) -> dict[str, SizeParam]:
        if not hasattr(model, "module"):
            return {}
        # An epoch then has as many steps as in a full fit. Batch normalization needs two rows.
        batch_size = SizeParam(default=model.batch_size, min_count=2)
        return {"iterator_train__batch_size": batch_size}

    def has_validation_split(self, model: Any) -> bool:
        return bool(getattr(model, "train_split", None))

    def disable_file_output(self, model: Any, create_directory: Callable[[], str]) -> None:
        if hasattr(model, "module"):
            callbacks.isolate_callbacks(model, create_directory)

    def create_seed_context(self, model: Any, seed: int) -> AbstractContextManager[None]:
        return training.seed_training(model, seed)

    def fit_clone(self, model: Any, X: Any, y: Any, seed: int, fit_params: dict[str, Any]) -> Any:
        fitted_net = training.train_network(model, X, y, seed, fit_params)
        self.predict(fitted_net, X)  # raises if a classifier's outputs are not probabilities
        return fitted_net

    def uses_library_predict(self, model: Any) -> bool:
        return calls.uses_library_predict(model)

    def predict_labels(self, model: Any, X: Any) -> NDArray[Any]:
        if not is_classifier(model):
            return np.ravel(self.predict(model, X))
        return _apply_to_input(model, X, partial(_predict_with_loader, model.predict))

    def predict(self, model: Any, X: Any) -> NDArray[Any]:
        outputs = _apply_to_input(model, X, partial(_compute_outputs, model, raw=False))
        if not np.isfinite(outputs).all():
            is_finite = np.isfinite(_apply_to_input(model, X, np.asarray))
            if not is_finite.all():
                raise ValueError(
                    f"The network cannot take NaN or infinity, but X contains "
                    f"{np.count_nonzero(~is_finite)} such values. Impute them in a Pipeline."
                )
        if is_classifier(model):
            _check_probabilities(outputs)
        return outputs

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        return _apply_to_input(model, X, partial(_compute_outputs, model, raw=True))

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> Representation | None:
        return dense.extract_representation(model, validation_rows)

    def create_gradient_source(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> GradientSource | None:
        if not calls.uses_library_predict(model):
            return None
        return AutogradGradients(model, validation_rows, raw)


def _apply_to_input(net: Any, X: Any, function: Callable[[Any], NDArray[Any]]) -> NDArray[Any]:
    """Apply `function` to X, converted to an input of a fitted net."""
    net.check_is_fitted()
    return calls.call_with_input(function, X, calls.get_input_dtype(net.module_))


def _compute_outputs(net: Any, rows: Any, raw: bool) -> NDArray[Any]:
    """Return a net's outputs, skipping its slow DataLoader unless prediction is customized."""
    if not (isinstance(rows, np.ndarray) and calls.uses_library_predict(net)):
        if not is_classifier(net):
            return _predict_with_loader(net.predict, rows)
        probabilities = _predict_with_loader(net.predict_proba, rows)
        return compute_log_odds(probabilities) if raw else probabilities
    torch = sys.modules["torch"]
    net.module_.eval()
    with torch.no_grad():
        chunk_outputs = [
            calls.compute_torch_outputs(net, net.module_, chunk.to(net.device or "cpu"), raw)
            for chunk in torch.from_numpy(rows).split(_ROWS_PER_CHUNK)
        ]
    return torch.cat(chunk_outputs).cpu().numpy()


def _predict_with_loader(predict: Callable[[Any], Any], rows: Any) -> NDArray[Any]:
    with seed_global_generators(0):  # a DataLoader draws a seed from the global generator
        return np.asarray(predict(rows))


def _check_probabilities(outputs: NDArray[Any]) -> None:
    row_sums = outputs.reshape(len(outputs), -1) @ np.ones(outputs[0].size, outputs.dtype)
    if not (outputs.min() >= 0 and np.abs(row_sums - 1).max() < _PROBABILITY_SUM_TOLERANCE):
        raise ValueError(
            f"The network's outputs are not probabilities: their minimum is {outputs.min():.3g}, "
            f"and their row sums range from {row_sums.min():.4g} to {row_sums.max():.4g}. "
            "skorch's default loss expects a module that ends in a softmax; for one that returns "
            "logits, pass criterion=torch.nn.CrossEntropyLoss. NaN means that training diverged."
        )
