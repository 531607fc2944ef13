"""Trains a skorch net reproducibly from a seed, through the net's `fit`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

from sklearn_uxai._models.skorch.calls import call_with_input, copy_module, get_input_dtype
from sklearn_uxai._runtime.randomness import seed_global_generators


def clone_network(net: Any) -> Any:
    """Return an unfitted copy, whose module can be trained even if it is TorchScript."""
    cloned_net = clone(net)
    if isinstance(net.module, sys.modules["torch"].nn.Module):
        # skorch's `__setattr__` restricts assignments of modules.
        vars(cloned_net)["module"] = copy_module(net.module)
    return cloned_net


def train_network(net: Any, X: Any, y: NDArray[Any], seed: int, fit_params: dict[str, Any]) -> Any:
    """Return a fitted copy of a net. A classifier's `y` holds the codes of its classes."""
    if "sample_weight" in fit_params and not has_fit_parameter(net, "sample_weight"):
        raise ValueError(
            f"sample_weight was passed, but {type(net).__name__}.fit takes no sample_weight. "
            "Use the criterion's weight."
        )
    initialized_net = _create_initialized_clone(net)

    def fit_member(rows: Any) -> Any:
        member = clone_network(net)
        with seed_training(member, seed):
            member.fit(rows, _convert_targets(net, initialized_net, rows, y), **fit_params)
        return member

    return call_with_input(fit_member, X, _get_float_dtype(initialized_net))


@contextmanager
def seed_training(net: Any, seed: int) -> Iterator[None]:
    """Initialize an unfitted net's weights from `seed`, and run the block seeded, on one thread."""
    torch = sys.modules["torch"]
    if str(net.device).startswith("cuda"):
        torch.cuda.init()  # so that its generators are seeded too
    with seed_global_generators(seed), ExitStack() as stack:
        # The order of summation, and so the fitted weights, would otherwise depend on n_jobs.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if isinstance(net.module, torch.nn.Module) and not net.warm_start:
            initialized_net = _create_initialized_clone(net)
            inspected_net = net if initialized_net is None else initialized_net
            _reset_layers(net.module, _find_frozen_parameters(inspected_net))
        yield


def _create_initialized_clone(net: Any) -> Any:
    """Return an initialized clone to inspect, or None if a subclass initializes only in `fit`."""
    with seed_global_generators(0), suppress(Exception):
        return clone_network(net).initialize()
    return None


def _get_float_dtype(initialized_net: Any) -> type:
    return np.float32 if initialized_net is None else get_input_dtype(initialized_net.module_)


def _convert_targets(net: Any, initialized_net: Any, rows: Any, y: NDArray[Any]) -> NDArray[Any]:
    """Convert `y` to the dtype and shape that the loss expects, since losses broadcast silently."""
    torch = sys.modules["torch"]
    skorch = sys.modules["skorch"]
    if is_classifier(net):
        loss_type = net.criterion if isinstance(net.criterion, type) else type(net.criterion)
        is_binary = isinstance(net, skorch.NeuralNetBinaryClassifier) or issubclass(
            loss_type, torch.nn.BCELoss | torch.nn.BCEWithLogitsLoss
        )
        return y.astype(_get_float_dtype(initialized_net) if is_binary else np.int64)
    output_shape: tuple[int, ...] = (1,)
    with suppress(Exception):  # `fit` raises the same error, unless it converts the rows itself
        outputs = initialized_net.forward(rows[:2])
        output_shape = (outputs[0] if isinstance(outputs, tuple) else outputs).shape[1:]
    return y.astype(_get_float_dtype(initialized_net)).reshape(len(y), *output_shape)


def _find_frozen_parameters(net: Any) -> set[str]:
    """Return the names of the parameters frozen in the first epoch, by a flag or a `Freezer`."""
    if net.initialized_:
        net.history.new_epoch()
        for _, callback in net.callbacks_:
            if isinstance(callback, sys.modules["skorch"].callbacks.ParamMapper):
                callback.on_epoch_begin(net)
        net.history.clear()
    return {name for name, x in net.module.named_parameters() if not x.requires_grad}


def _reset_layers(module: Any, frozen_names: set[str]) -> None:
    """Reinitialize the unfrozen layers, since all clones of a module instance have its weights."""
    for prefix, layer in module.named_modules():
        reset_layer = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
        if reset_layer and frozen_names.isdisjoint(x for x, _ in layer.named_parameters(prefix)):
            reset_layer()
