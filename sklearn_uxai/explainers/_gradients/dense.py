"""Gradients of a dense network, integrated along straight paths by backpropagation.

The first layer's preactivations are linear along a path. That layer therefore needs one matrix
product per row instead of one per step, in both the forward and the backward pass.
"""

from typing import Any, NamedTuple

import numpy as np

from sklearn_uxai._compiled.activations import RELU, apply_activation
from sklearn_uxai._compiled.kernel import as_contiguous, blas_kernel
from sklearn_uxai._compiled.links import compute_link_gradient
from sklearn_uxai._models.representations.dense import DenseModel, FlatLayers, get_layer_weights
from sklearn_uxai._typing import Floats, Indices
from sklearn_uxai.explainers._gradients.gates import TwoLayerReluNetwork

# Points that pass through all layers together, so that their activations stay in the CPU cache.
_POINTS_PER_BLOCK = 256


class Paths(NamedTuple):
    """Paths in the space of the first layer's preactivations, and a quadrature rule."""

    start: Floats  # (unit,), without the bias
    directions: Floats  # (row, unit): each path's end minus the start
    nodes: Floats  # increasing, from 0 to 1
    weights: Floats
    link: int
    targets: Indices


class DenseGradients:
    """Differentiates an extracted network. Its hidden layers have the `dtype` of its outputs."""

    name = "dense"

    def __init__(self, model: DenseModel, link: int, dtype: np.dtype[Any]) -> None:
        layers = model.layers
        is_float32 = dtype == np.float32 and len(layers.activations) > 1
        layer_dtype = np.float32 if is_float32 else np.float64
        self._layers = layers._replace(
            weights=layers.weights.astype(layer_dtype), biases=layers.biases.astype(layer_dtype)
        )
        self._link = link
        self._matrices = [get_layer_weights(layers, i) for i in range(len(layers.biases))]
        self._relu_network = None
        if list(layers.activations[:-1]) == [RELU, RELU]:
            self._relu_network = TwoLayerReluNetwork.from_layers(self._matrices, layers.biases)

    def integrate_gradients(
        self, start: Floats, ends: Floats, nodes: Floats, weights: Floats, targets: Indices
    ) -> Floats:
        """Return the weighted sum of the gradients on the path from `start` to each of `ends`."""
        if self._relu_network is not None:
            return self._relu_network.integrate_gradients(
                start, ends, nodes, weights, self._link, targets
            )
        layers = self._layers
        input_weights = self._matrices[0]
        paths = Paths(
            start=start @ input_weights,
            directions=(ends - start) @ input_weights,
            nodes=nodes,
            weights=weights,
            link=self._link,
            targets=as_contiguous(targets),
        )
        gradients = np.zeros_like(paths.directions)
        max_width = layers.biases.shape[1]
        workspace = np.empty(
            (len(layers.activations) + 2, _POINTS_PER_BLOCK * max_width), layers.weights.dtype
        )
        _backpropagate_paths(paths, layers, workspace, gradients)
        return gradients @ input_weights.T


@blas_kernel
def _backpropagate_paths(paths: Paths, layers: FlatLayers, workspace: Floats, out: Floats) -> None:
    """Run a forward and a backward pass on each block of points, where a point is a (row, step).

    The weighted gradients with respect to the first layer's preactivations are added to the
    (row, unit) array `out`. Layers alternate between rows 0 and 1 of `workspace`, and its other
    rows hold the derivatives of each layer's activation.
    """
    widths = layers.widths
    n_layers = len(layers.activations)
    n_steps = len(paths.nodes)
    for start in range(0, len(out) * n_steps, _POINTS_PER_BLOCK):
        n_points = min(_POINTS_PER_BLOCK, len(out) * n_steps - start)
        # Holds the activations in the forward pass, and the gradients in the backward pass.
        units = workspace[0, : n_points * widths[1]].reshape(n_points, widths[1])
        for i in range(n_points):
            direction = paths.directions[(start + i) // n_steps]
            node = paths.nodes[(start + i) % n_steps]
            for j in range(widths[1]):
                units[i, j] = paths.start[j] + node * direction[j]
        for layer in range(n_layers):
            width = widths[layer + 1]
            if layer:
                buffer = workspace[layer % 2, : n_points * width].reshape(n_points, width)
                units = np.dot(units, get_layer_weights(layers, layer), buffer)
            derivatives = workspace[2 + layer, : n_points * width].reshape(n_points, width)
            apply_activation(layers.activations[layer], layers.biases[layer], units, derivatives)
        for i in range(n_points):
            row, step = divmod(start + i, n_steps)
            compute_link_gradient(paths.link, paths.targets[row], paths.weights[step], units[i])
        for layer in range(n_layers - 1, 0, -1):
            flat_gradients = workspace[(layer - 1) % 2, : n_points * widths[layer]]
            previous_derivatives = workspace[1 + layer]
            units = np.dot(
                units,
                get_layer_weights(layers, layer).T,
                flat_gradients.reshape(n_points, widths[layer]),
            )
            for i in range(len(flat_gradients)):
                flat_gradients[i] *= previous_derivatives[i]
        for i in range(n_points):
            row_gradient = out[(start + i) // n_steps]
            for j in range(widths[1]):
                row_gradient[j] += units[i, j]
