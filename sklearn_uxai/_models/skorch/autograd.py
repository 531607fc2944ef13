"""Gradients of any skorch network, by batched autograd on the module's device."""

import sys
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._models.skorch.calls import (
    as_network_input,
    compute_torch_outputs,
    copy_module,
    get_input_dtype,
)
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._typing import Floats, Indices

# The activations of one pass on a CPU: few enough to stay in its cache.
_CPU_ACTIVATIONS_PER_PASS = 2**18
# The activations of one pass on an accelerator: enough to saturate it.
_ACCELERATOR_ACTIVATIONS_PER_PASS = 2**24
# Amortizes the overhead of a pass through a module whose layers exceed those limits.
_MIN_POINTS_PER_PASS = 16
# The number of validation rows with which the module's layers are traced.
_TRACE_ROW_COUNT = 16
# The absolute difference in the outputs that rounding may cause when the head is split off.
_HEAD_TOLERANCE = 1e-6

# The constants below decide only whether a discontinuous network raises an error.
# `tests/estimators/test_network_members.py` checks them on modules that embed or round inputs.

# The number of validation rows whose paths are checked at construction.
_CONTINUITY_ROW_COUNT = 8
# A path whose relative completeness error exceeds this is checked for a discontinuity.
_SUSPECT_ERROR = 0.2
# A relative completeness error that still exceeds this with the most steps is a discontinuity.
_DISCONTINUITY_ERROR = 0.02
# The steps of the check. The second count runs only on the paths that fail with the first.
_CONTINUITY_STEP_COUNTS = (64, 4096)
# Bounds the cost of the second step count, since one discontinuous path is enough to raise.
_MAX_RECHECKED_PATHS = 2
# The completeness error that is attributed to rounding, as a fraction of the largest output.
_ROUNDING_TOLERANCE = 1e-5

# The value that a split-off head returns. A context variable, since threads share the module.
_head_output: ContextVar[Any] = ContextVar("head_output")


def _get_head_output(*_: Any) -> Any:
    return _head_output.get()


class _LayerCall(NamedTuple):
    """One forward call of a layer, with copies of its first input and its output."""

    layer: Any
    input: Any
    output: Any


def _trace_layers(module: Any, rows: Any, layer_types: tuple[type, ...]) -> list[_LayerCall]:
    """Run a module on `rows`, and return each call of a layer of one of `layer_types`."""
    layer_calls: list[_LayerCall] = []

    def record_call(layer: Any, inputs: Any, output: Any) -> None:
        # Copied, because the next activation may work in place.
        layer_calls.append(_LayerCall(layer, inputs[0].clone(), output.clone()))

    hooks = [
        layer.register_forward_hook(record_call)
        for layer in module.modules()
        if type(layer) in layer_types
    ]
    with sys.modules["torch"].no_grad():
        module(rows)
    for hook in hooks:
        hook.remove()
    return layer_calls


class AutogradGradients:
    """Differentiates a copy of the module, in the module's precision.

    If the input reaches the rest of the module (the *tail*) only through one linear or
    convolutional layer (the *head*), the head's output is linear along a path. The head then runs
    once for each row, and only the tail runs at every quadrature node.
    """

    name = "autograd"

    def __init__(self, net: Any, validation_rows: Any, raw: bool) -> None:
        nn = sys.modules["torch"].nn
        self._net = net
        self._is_raw = raw
        self._dtype = get_input_dtype(net.module_)
        self._module = copy_module(net.module_).eval()
        if np.ndim(validation_rows) > 2:  # paths and gradients are over flat rows
            unflatten = nn.Unflatten(1, validation_rows.shape[1:])
            self._module = nn.Sequential(unflatten, self._module).eval()
            validation_rows = validation_rows.reshape(len(validation_rows), -1)
        for parameter in self._module.parameters():
            parameter.requires_grad = False
        self._head: Any = None
        self._supports_channels_last = False
        for layer in self._module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN differentiates these in training mode only
                layer.train()
                layer.dropout = 0.0
                layer.flatten_parameters()

        rows = self._to_tensor(as_network_input(validation_rows, self._dtype)[:_TRACE_ROW_COUNT])
        linear_types = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        try:
            layer_calls = _trace_layers(self._module, rows, linear_types)
        except (RuntimeError, TypeError) as error:  # it takes integers, or columns by name
            raise self._make_discontinuity_error() from error
        max_width = max([rows.shape[1], *(x.output.numel() // len(rows) for x in layer_calls)])
        is_cpu = rows.device.type == "cpu"
        max_activations = _CPU_ACTIVATIONS_PER_PASS if is_cpu else _ACCELERATOR_ACTIVATIONS_PER_PASS
        self._points_per_pass = max(_MIN_POINTS_PER_PASS, max_activations // max_width)
        if layer_calls and layer_calls[0].input.flatten().equal(rows.flatten()):
            self._try_split_head(layer_calls[0].layer, layer_calls[0].input.shape[1:], rows)

        points = as_network_input(validation_rows, np.float64)
        ends = points[:_CONTINUITY_ROW_COUNT]
        self._check_continuity(points.mean(axis=0), ends, np.zeros(len(ends), np.intp))

    def _make_discontinuity_error(self) -> ValueError:
        # A `FlatModule` lists the user's module first.
        module = next(self._net.module_.modules())
        return ValueError(
            f"Gradients cannot explain the module {type(module).__name__}, which takes "
            "columns as integer codes or rounds them, as an embedding does. "
            "Use explainer='shapley'."
        )

    def _try_split_head(self, layer: Any, input_shape: Any, rows: Any) -> None:
        """Split `layer` off as the head, and undo that if the outputs on `rows` change."""
        torch = sys.modules["torch"]
        expected = self._apply_tail(rows)
        self._head = deepcopy(layer)
        self._head_input_shape = input_shape
        layer.forward = _get_head_output
        try:
            actual = self._apply_tail(self._apply_head(rows))
            is_unchanged = torch.allclose(actual, expected, atol=_HEAD_TOLERANCE)
        except (RuntimeError, ValueError):
            is_unchanged = False
        if not is_unchanged:
            self._head = None
            del layer.forward
        elif len(input_shape) == 3:  # (channel, height, width)
            with suppress(RuntimeError):  # `view` works on one memory layout only
                head_outputs = self._apply_head(rows)
                self._apply_tail(head_outputs.contiguous(memory_format=torch.channels_last))
                self._supports_channels_last = True

    def _to_tensor(self, array: NDArray[Any]) -> Any:
        torch = sys.modules["torch"]
        return torch.as_tensor(np.asarray(array, self._dtype), device=self._net.device)

    def _apply_head(self, rows: Any) -> Any:
        """Return the head's outputs, or `rows` if there is no head."""
        return rows if self._head is None else self._head(rows.reshape(-1, *self._head_input_shape))

    def _apply_tail(self, head_outputs: Any) -> Any:
        """Return the net's outputs, given the result of `_apply_head`."""
        if self._head is None:
            return compute_torch_outputs(self._net, self._module, head_outputs, self._is_raw)
        # The module gets rows of NaN, which reach the outputs if any other layer uses them.
        n_columns = self._head_input_shape.numel()
        nan_rows = head_outputs.new_full((1, 1), np.nan).expand(len(head_outputs), n_columns)
        token = _head_output.set(head_outputs)
        try:
            return compute_torch_outputs(self._net, self._module, nan_rows, self._is_raw)
        finally:
            _head_output.reset(token)

    def integrate_gradients(
        self, start: Floats, ends: Floats, nodes: Floats, weights: Floats, targets: Indices
    ) -> Floats:
        """Return the weighted sum of gradients on the straight path from `start` to each end."""
        gradients = self._compute_path_gradients(start, ends, nodes, weights, targets)
        errors = self._compute_completeness_errors(start, ends, gradients, targets)
        if errors.max() > _SUSPECT_ERROR:
            worst_path = errors.argmax()
            self._check_continuity(start, ends[[worst_path]], targets[[worst_path]])
        return gradients

    def _compute_completeness_errors(
        self, start: Floats, ends: Floats, gradients: Floats, targets: Indices
    ) -> Floats:
        """Return the fraction of each path's change in output that its gradients do not explain."""
        torch = sys.modules["torch"]
        with torch.no_grad():
            head_outputs = self._apply_head(self._to_tensor(np.vstack([start, ends])))
            if self._supports_channels_last:
                head_outputs = head_outputs.contiguous(memory_format=torch.channels_last)
            outputs = self._apply_tail(head_outputs).cpu().numpy()
        output_indices = targets.clip(max=outputs.shape[1] - 1)
        end_outputs = outputs[1 + np.arange(len(ends)), output_indices]
        output_changes = end_outputs - outputs[0, output_indices]
        attributions = (ends - start) * gradients
        magnitudes = np.maximum(np.abs(attributions).sum(axis=1), np.abs(output_changes))
        rounding_error = _ROUNDING_TOLERANCE * np.abs(outputs).max()
        absolute_errors = np.abs(attributions.sum(axis=1) - output_changes) - rounding_error
        return absolute_errors / np.where(magnitudes > 0, magnitudes, 1)

    def _check_continuity(self, start: Floats, ends: Floats, targets: Indices) -> None:
        """Raise if the output is discontinuous on a path, which no number of steps integrates."""
        for n_steps in _CONTINUITY_STEP_COUNTS:
            nodes = (np.arange(n_steps) + 0.5) / n_steps  # the midpoint rule
            weights = np.full(n_steps, 1 / n_steps)
            gradients = self._compute_path_gradients(start, ends, nodes, weights, targets)
            errors = self._compute_completeness_errors(start, ends, gradients, targets)
            failed_paths = np.flatnonzero(errors > _DISCONTINUITY_ERROR)[:_MAX_RECHECKED_PATHS]
            if len(failed_paths) == 0:
                return
            ends = ends[failed_paths]
            targets = targets[failed_paths]
        raise self._make_discontinuity_error()

    def _compute_path_gradients(
        self, start: Floats, ends: Floats, nodes: Floats, weights: Floats, targets: Indices
    ) -> Floats:
        """Return the result of `integrate_gradients`, without checking for discontinuities."""
        torch = sys.modules["torch"]
        nodes_per_pass = min(len(nodes), self._points_per_pass)
        rows_per_pass = self._points_per_pass // nodes_per_pass
        node_chunks = self._to_tensor(nodes).split(nodes_per_pass)
        weight_chunks = self._to_tensor(weights).split(nodes_per_pass)
        origin = self._apply_head(self._to_tensor(start[None]))
        gradients = np.empty_like(ends)
        with torch.enable_grad():
            for row_start in range(0, len(ends), rows_per_pass):
                raise_if_interrupted()
                row_end = row_start + rows_per_pass
                # Passes are padded to one size, so that rounding does not depend on the batch.
                row_indices = np.arange(row_start, row_end).clip(max=len(ends) - 1)
                rows = self._to_tensor(ends[row_indices]).requires_grad_()
                head_outputs = self._apply_head(rows)
                displacements = head_outputs.detach() - origin
                row_targets = torch.as_tensor(targets[row_indices], device=rows.device)
                tail_gradients = sum(
                    self._sum_tail_gradients(
                        origin, displacements, row_targets, node_chunk, weight_chunk
                    )
                    for node_chunk, weight_chunk in zip(node_chunks, weight_chunks, strict=True)
                )
                row_gradients = torch.autograd.grad(head_outputs, rows, tail_gradients)[0]
                gradients[row_start:row_end] = row_gradients[: len(ends) - row_start].cpu().numpy()
        return gradients

    def _sum_tail_gradients(
        self, origin: Any, displacements: Any, targets: Any, nodes: Any, weights: Any
    ) -> Any:
        """Return the weighted sum of the tail's gradients at `origin + node * displacements`."""
        torch = sys.modules["torch"]
        is_channels_last = displacements.ndim == 4 and self._supports_channels_last
        if is_channels_last:  # pooling and convolutions are much faster in this layout
            origin = origin.permute(0, 2, 3, 1).contiguous()
            displacements = displacements.permute(0, 2, 3, 1).contiguous()
        broadcast_nodes = nodes.reshape(-1, *[1] * displacements.ndim)
        points = torch.addcmul(origin, broadcast_nodes, displacements).flatten(0, 1)
        points.requires_grad_()
        tail_inputs = points.permute(0, 3, 1, 2) if is_channels_last else points
        # Copied, because the module may apply an activation in place.
        outputs = self._apply_tail(tail_inputs.clone())
        output_indices = targets.clamp(max=outputs.shape[1] - 1).repeat(len(nodes))
        target_outputs = outputs.gather(1, output_indices[:, None])
        if not target_outputs.requires_grad:
            raise self._make_discontinuity_error()
        gradients = torch.autograd.grad(target_outputs.sum(), points)[0]
        weighted_sum = (weights @ gradients.reshape(len(nodes), -1)).reshape(displacements.shape)
        return weighted_sum.permute(0, 3, 1, 2) if is_channels_last else weighted_sum
