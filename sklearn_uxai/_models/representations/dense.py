"""The library-independent representation of a dense network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import gen_batches

from sklearn_uxai._compiled.activations import apply_activation
from sklearn_uxai._compiled.kernel import as_contiguous, blas_kernel
from sklearn_uxai._models.representations.base import EncodedInput
from sklearn_uxai._tables.profile import get_all_columns
from sklearn_uxai._typing import Floats, Indices

# Rows that pass through all layers together, so that their activations stay in the CPU cache.
_ROWS_PER_BLOCK = 256
# Sparse input is converted to dense in chunks of 32 MiB.
_DENSE_ENTRIES_PER_CHUNK = 2**22


class Layer(NamedTuple):
    """A layer that computes `activation(inputs @ weights + bias)`."""

    weights: NDArray[np.floating]
    bias: NDArray[np.floating]
    activation: int


class FlatLayers(NamedTuple):
    """All layers in flat arrays, so that one compiled kernel serves any depth."""

    widths: Indices  # the number of inputs, then each layer's number of outputs
    weight_offsets: Indices  # (n_layers + 1,): the start of each layer's matrix in `weights`
    weights: Floats
    biases: Floats  # (n_layers, max_width), padded with zeros
    activations: Indices


@dataclass(frozen=True, eq=False)
class DenseModel:
    """A model whose output is `link(layers(x))`, evaluated in float64."""

    family = "dense"
    is_faster_than_library = True

    layers: FlatLayers
    link: int
    scale: float = 1.0

    @classmethod
    def from_layers(cls, layers: Sequence[Layer], link: int) -> "DenseModel":
        """Pack `layers` into flat arrays."""
        widths = np.array([len(layers[0].weights), *(len(layer.bias) for layer in layers)])
        biases = np.zeros((len(layers), widths[1:].max()))
        for padded_bias, layer in zip(biases, layers, strict=True):
            padded_bias[: len(layer.bias)] = layer.bias
        flat_layers = FlatLayers(
            widths=widths,
            weight_offsets=np.cumsum([0, *(layer.weights.size for layer in layers)]),
            weights=np.concatenate([layer.weights.ravel() for layer in layers], dtype=np.float64),
            biases=biases,
            activations=np.array([layer.activation for layer in layers]),
        )
        return cls(flat_layers, link)

    def encode_input(self, X: Any) -> EncodedInput:
        """Return the input as (n_columns, n_rows). Sparse input stays sparse."""
        return sparse.csr_array(X, dtype=np.float64).T if sparse.issparse(X) else get_all_columns(X)

    def compute_sums(self, encoded: EncodedInput) -> Floats:
        """Return the last layer's outputs, as (n_margins, n_rows)."""
        out = np.empty((encoded.shape[1], self.layers.widths[-1]))
        workspace = np.empty((3, _ROWS_PER_BLOCK * self.layers.biases.shape[1]))
        if sparse.issparse(encoded):
            rows_per_chunk = max(1, _DENSE_ENTRIES_PER_CHUNK // encoded.shape[0])
            for row_slice in gen_batches(len(out), rows_per_chunk):
                _run_forward_pass(
                    self.layers, encoded.T[row_slice].toarray(), workspace, out[row_slice]
                )
        else:
            _run_forward_pass(self.layers, as_contiguous(encoded.T), workspace, out)
        return out.T


@blas_kernel
def get_layer_weights(layers: FlatLayers, layer: int) -> Floats:
    """Return the (n_inputs, n_outputs) weight matrix of `layer`."""
    flat_weights = layers.weights[layers.weight_offsets[layer] : layers.weight_offsets[layer + 1]]
    return flat_weights.reshape(layers.widths[layer], layers.widths[layer + 1])


@blas_kernel
def _run_forward_pass(layers: FlatLayers, rows: Floats, workspace: Floats, out: Floats) -> None:
    """Pass blocks of `rows` through all layers, and write the last layer's outputs to `out`.

    Layers alternate between rows 0 and 1 of `workspace`. Row 2 receives the unused derivatives.
    """
    n_layers = len(layers.activations)
    derivatives = workspace[2:]
    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        inputs = rows[start : start + _ROWS_PER_BLOCK]
        for layer in range(n_layers):
            weights = get_layer_weights(layers, layer)
            n_outputs = layers.widths[layer + 1]
            outputs = workspace[layer % 2, : len(inputs) * n_outputs].reshape(
                len(inputs), n_outputs
            )
            if layer == n_layers - 1:
                outputs = out[start : start + _ROWS_PER_BLOCK]
            if n_outputs == 1:  # a matrix-matrix product would first copy its operands
                np.dot(inputs, weights.reshape(-1), outputs.reshape(len(inputs)))
            else:
                np.dot(inputs, weights, outputs)
            apply_activation(layers.activations[layer], layers.biases[layer], outputs, derivatives)
            inputs = outputs
