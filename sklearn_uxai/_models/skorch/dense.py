"""Extracts a dense network from a torch module, however its `forward` is written.

The module is run once, and every operation on its input is recorded. It is dense if they form
one chain of linear layers, batch norms, known activations and reshapes. Any other operation
prevents extraction, since it might affect only rows that differ from the validation rows.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.base import is_classifier

from sklearn_uxai._compiled.activations import ACTIVATIONS, LINEAR, RELU, apply_activation
from sklearn_uxai._compiled.links import EXPONENTIAL, IDENTITY, LOGISTIC, SOFTMAX
from sklearn_uxai._models.representations.dense import DenseModel, Layer
from sklearn_uxai._models.skorch.calls import (
    as_network_input,
    compute_torch_outputs,
    get_input_dtype,
)
from sklearn_uxai._typing import Floats

# The torch functions that are affine maps in evaluation mode.
_LAYER_OPERATIONS = {"linear", "batch_norm"}
# The elementwise functions that the compiled kernels implement.
_ACTIVATION_OPERATIONS = {"relu", "tanh", "sigmoid", "leaky_relu", "elu", "silu", "gelu"}
# These combine columns, so they are supported only after the last layer, as part of the link.
_LINK_OPERATIONS = {"softmax", "log_softmax"}
# These change a tensor's shape or memory, and not its values.
_RESHAPE_OPERATIONS = {"view", "reshape", "flatten", "squeeze", "contiguous", "clone"}
# In evaluation mode, these preserve the values if their result is float32 or float64.
_IDENTITY_OPERATIONS = {"dropout", "float", "double", "to"}
# These return a tensor's metadata, and so are not part of the chain. "get" is any property access.
_METADATA_OPERATIONS = {"get", "size", "dim", "len"}

# torch's default for the `eps` of `batch_norm`.
_DEFAULT_BATCH_NORM_EPS = 1e-5
# An activation is identified by its float64 values, which may differ only by rounding.
_ACTIVATION_TOLERANCE = 1e-10
# A link is identified by its outputs, which may have float32 rounding error.
_LINK_RTOL = 1e-4
# The same allowance for outputs near zero, where a relative tolerance is too strict.
_LINK_ATOL = 1e-6


class _Operation(NamedTuple):
    """One recorded call of a torch function on the input, or on a tensor derived from it."""

    name: str
    function: Callable[[Any], Any]  # repeats the call on another tensor
    arguments: dict[int | str, Any]  # all but that tensor, by index or by name
    input_shape: tuple[int, ...]


def extract_representation(net: Any, validation_rows: Any) -> DenseModel | None:
    """Return a skorch net's layers, or None if its module is not a chain of dense layers."""
    torch = sys.modules["torch"]
    rows = torch.from_numpy(as_network_input(validation_rows, get_input_dtype(net.module_)))
    rows = rows.to(net.device or "cpu")
    with torch.no_grad():
        operations = _trace_operations(net.module_.eval(), rows)
        layer_indices = [i for i, x in enumerate(operations) if x.name in _LAYER_OPERATIONS]
        if not layer_indices:
            return None
        link_start = layer_indices[-1] + 1
        layers = _convert_to_layers(operations[:link_start], len(rows))
        if not layers:
            return None
        link = _find_link(net, operations[link_start:], rows, len(layers[-1].bias))
    weights, bias, _ = layers[-1]
    if link == LOGISTIC and len(bias) == 2:  # the margin is the difference of the two logits
        layers[-1] = Layer(np.diff(weights), np.diff(bias), LINEAR)
    return None if link is None else DenseModel.from_layers(layers, link)


def _trace_operations(module: Any, rows: Any) -> list[_Operation]:
    """Return the operations from `rows` to the output, or none unless they form a known chain."""
    torch = sys.modules["torch"]
    operations: list[_Operation] = []
    traced_tensors = [rows.clone()]
    unsupported_names = []

    class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            result = func(*args, **kwargs)
            name = func.__name__.strip("_")
            operands = [*args, *kwargs.values()]
            operands += [item for x in operands if isinstance(x, list | tuple) for item in x]
            n_traced_operands = sum(any(x is tensor for tensor in traced_tensors) for x in operands)
            is_metadata = name in _METADATA_OPERATIONS and not torch.is_tensor(result)
            if n_traced_operands == 0 or is_metadata:
                return result
            is_chained = n_traced_operands == 1 and bool(args) and args[0] is traced_tensors[-1]
            if _is_supported_operation(name, result) and is_chained:

                def repeat_call(tensor: Any) -> Any:
                    return func(tensor, *args[1:], **kwargs)

                arguments = dict(enumerate(args[1:])) | kwargs
                operations.append(_Operation(name, repeat_call, arguments, tuple(args[0].shape)))
                traced_tensors.append(result)
            else:
                unsupported_names.append(name)
            return result

    try:
        with Recorder():
            output = module(traced_tensors[0])
    except (RuntimeError, TypeError):  # it does not take a float tensor
        return []
    output = output[0] if isinstance(output, tuple) else output
    return operations if output is traced_tensors[-1] and not unsupported_names else []


def _is_supported_operation(name: str, result: Any) -> bool:
    if name in _IDENTITY_OPERATIONS:
        return result.is_floating_point() and result.element_size() >= np.float32().itemsize
    return name in (
        _LAYER_OPERATIONS | _ACTIVATION_OPERATIONS | _LINK_OPERATIONS | _RESHAPE_OPERATIONS
    )


def _convert_to_layers(operations: list[_Operation], n_rows: int) -> list[Layer] | None:
    """Return equivalent layers, with consecutive affine maps merged, or None if unsupported."""
    layers: list[Layer] = []
    for operation in operations:
        is_previous_linear = bool(layers) and layers[-1].activation == LINEAR
        if operation.name in _LAYER_OPERATIONS and operation.input_shape[:-1] == (n_rows,):
            weights, bias = _extract_affine_map(operation)
            if is_previous_linear:
                previous_layer = layers.pop()
                bias = previous_layer.bias @ weights + bias
                weights = previous_layer.weights @ weights
            layers.append(Layer(weights, bias, LINEAR))
        elif operation.name in _ACTIVATION_OPERATIONS and is_previous_linear:
            activation = _identify_activation(operation)
            if activation is not None:
                layers[-1] = layers[-1]._replace(activation=activation)
            elif operation.name == "leaky_relu":
                layers[-1:] = _expand_leaky_relu(layers[-1], operation)
            else:
                return None
        elif operation.name not in _RESHAPE_OPERATIONS | _IDENTITY_OPERATIONS:
            return None
    return layers


def _expand_leaky_relu(layer: Layer, operation: _Operation) -> list[Layer]:
    """Return layers for a leaky ReLU of any slope, which is relu(x) - slope * relu(-x)."""
    negated_slope = float(operation.function(-sys.modules["torch"].ones(1).double()))
    relu_layer = Layer(
        np.hstack([layer.weights, -layer.weights]), np.append(layer.bias, -layer.bias), RELU
    )
    n_units = len(layer.bias)
    identity = np.eye(n_units)
    sum_layer = Layer(np.vstack([identity, negated_slope * identity]), np.zeros(n_units), LINEAR)
    return [relu_layer, sum_layer]


def _extract_affine_map(operation: _Operation) -> tuple[Floats, Floats]:
    """Return the weights and the bias of a linear layer or a batch norm."""

    def get_argument(index: int, name: str, default: Any = None) -> Any:
        tensor = operation.arguments.get(index, operation.arguments.get(name))
        return default if tensor is None else tensor.detach().cpu().double().numpy()

    if operation.name == "linear":
        weights = get_argument(0, "weight").T
        return weights, get_argument(1, "bias", default=np.zeros(weights.shape[1]))
    eps = operation.arguments.get("eps", _DEFAULT_BATCH_NORM_EPS)
    variance = get_argument(1, "running_var") + eps
    scale = get_argument(2, "weight", default=1.0) / np.sqrt(variance)
    bias = get_argument(3, "bias", default=0.0) - scale * get_argument(0, "running_mean")
    return np.diag(scale), bias


def _identify_activation(operation: _Operation) -> int | None:
    """Return the compiled activation that equals an operation with its arguments, or None."""
    grid = np.linspace(-6, 6, 25)[None]
    expected = operation.function(sys.modules["torch"].tensor(grid)).numpy()
    for activation in ACTIVATIONS:
        actual = grid.copy()
        apply_activation(activation, np.zeros(grid.size), actual, np.empty_like(grid))
        if np.allclose(actual, expected, rtol=0, atol=_ACTIVATION_TOLERANCE):
            return activation
    return None


def _find_link(
    net: Any, link_operations: list[_Operation], rows: Any, n_margins: int
) -> int | None:
    """Return the link that follows the last layer, tested on small to large margins, or None."""

    def apply_operations(margins: Any) -> Any:
        for operation in link_operations:
            margins = operation.function(margins)
        return margins

    magnitudes = np.geomspace(0.1, 20, len(rows))[:, None]
    margins = magnitudes * np.random.default_rng(0).normal(size=(len(rows), n_margins))
    output_tensor = compute_torch_outputs(
        net, apply_operations, rows.new_tensor(margins), raw=False
    )
    actual = output_tensor.cpu().numpy()
    outputs_by_link = {}
    if is_classifier(net):
        logits = np.column_stack([np.zeros(len(rows)), margins]) if n_margins == 1 else margins
        outputs_by_link[LOGISTIC if n_margins <= 2 else SOFTMAX] = softmax(logits, axis=1)
    elif net.predict_nonlinearity in ("auto", None, sys.modules["torch"].exp):
        outputs_by_link = {IDENTITY: margins, EXPONENTIAL: np.exp(margins)}
    for link, expected in outputs_by_link.items():
        if np.allclose(actual, expected, rtol=_LINK_RTOL, atol=_LINK_ATOL):
            return link
    return None
