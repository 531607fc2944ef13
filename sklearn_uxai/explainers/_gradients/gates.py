"""Gradients of a network with two hidden ReLU layers, without a matrix product at each step.

A hidden unit is *active* if its preactivation is positive. Along a straight path, between the
steps at which a unit changes state, the second layer's preactivations are linear and the margins'
gradients are constant. Both are therefore updated incrementally, only at those steps.

Each hidden layer is padded with inactive units to a multiple of 64, so that 64 units are one SIMD
vector and their states are one bitmask.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import (
    allocate_aligned_zeros,
    as_contiguous,
    kernel,
    round_up_to_multiple,
    subroutine,
)
from sklearn_uxai._compiled.links import compute_link_gradient
from sklearn_uxai._compiled.vectors import (
    compare_greater,
    fill_lanes64,
    find_lowest_bit,
    load_lanes64,
    store_lanes,
    sum_lanes,
)
from sklearn_uxai._typing import Floats, Indices


class TwoLayerReluNetwork(NamedTuple):
    """The padded parameters of a network with two hidden ReLU layers."""

    first_weights: Floats  # (column, first-layer unit)
    second_weights: Floats  # (first-layer unit, second-layer unit)
    second_weights_transposed: Floats
    output_weights: Floats  # (margin, second-layer unit)
    first_bias: Floats
    second_bias: Floats
    output_bias: Floats

    @classmethod
    def from_layers(cls, matrices: list[Floats], biases: Floats) -> Self:
        """Pad the weight `matrices` and the `biases` of the hidden layers and the output layer."""
        first_weights, second_weights, output_weights = matrices
        first_width, second_width = (round_up_to_multiple(x, 64) for x in second_weights.shape)
        n_margins = output_weights.shape[1]
        return cls(
            first_weights=_copy_padded(first_weights, (len(first_weights), first_width)),
            second_weights=_copy_padded(second_weights, (first_width, second_width)),
            second_weights_transposed=_copy_padded(second_weights.T, (second_width, first_width)),
            output_weights=_copy_padded(output_weights.T, (n_margins, second_width)),
            first_bias=_copy_padded(biases[0, : len(second_weights)], (first_width,)),
            second_bias=_copy_padded(biases[1, : len(output_weights)], (second_width,)),
            output_bias=as_contiguous(biases[2, :n_margins]),
        )

    def integrate_gradients(
        self,
        start: Floats,
        ends: Floats,
        nodes: Floats,
        weights: Floats,
        link: int,
        targets: Indices,
    ) -> Floats:
        """Return the weighted sum of the gradients on the path from `start` to each of `ends`."""
        first_intercepts = start @ self.first_weights + self.first_bias
        is_active = first_intercepts > 0
        second_intercepts = (first_intercepts * is_active) @ self.second_weights + self.second_bias
        jacobian = (self.output_weights * (second_intercepts > 0)) @ self.second_weights_transposed
        directions = ends - start
        first_slopes = directions @ self.first_weights
        second_slopes = directions @ ((self.first_weights * is_active) @ self.second_weights)
        state = _PathState(
            first_slopes=allocate_aligned_zeros(first_intercepts.shape),
            gradient=allocate_aligned_zeros(first_intercepts.shape),
            second_intercepts=allocate_aligned_zeros(second_intercepts.shape),
            second_slopes=allocate_aligned_zeros(second_intercepts.shape),
            jacobian=allocate_aligned_zeros(jacobian.shape),
            margins=np.empty(len(jacobian)),
            active_bits=np.empty((2, max(self.second_weights.shape) // 64), np.int64),
        )
        _integrate_paths(
            self,
            first_intercepts,
            second_intercepts,
            jacobian,
            first_slopes,
            second_slopes,
            nodes,
            weights,
            link,
            as_contiguous(targets),
            state,
        )
        gradients = first_slopes  # overwritten by the kernel
        return gradients @ self.first_weights.T


class _PathState(NamedTuple):
    """The state of one path. At node t, a layer's preactivations are `intercepts + t * slopes`."""

    first_slopes: Floats
    gradient: Floats  # the weighted sum so far, with respect to the first layer's preactivations
    second_intercepts: Floats
    second_slopes: Floats
    jacobian: Floats  # (margin, unit): of the margins with respect to the first layer's activations
    margins: Floats
    active_bits: NDArray[np.int64]  # (layer, word): bitmasks of the active units


def _copy_padded(array: Floats, shape: tuple[int, ...]) -> Floats:
    """Return an aligned copy of `array`, padded with zeros to `shape`."""
    padded = allocate_aligned_zeros(shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded


@kernel
def _integrate_paths(
    network: TwoLayerReluNetwork,
    first_intercepts: Floats,
    second_intercepts: Floats,
    jacobian: Floats,
    first_slopes: Floats,
    second_slopes: Floats,
    nodes: Floats,
    weights: Floats,
    link: int,
    targets: Indices,
    state: _PathState,
) -> None:
    """Overwrite each row of `first_slopes` with its path's final `state.gradient`.

    The intercepts and `jacobian` are those at the paths' common start, and the slopes have one row
    for each path. A first-layer unit that changes state updates the second layer's intercepts and
    slopes. A second-layer unit that changes state updates the Jacobian.
    """
    first_width, second_width = network.second_weights.shape
    n_margins = len(jacobian)
    for row_index in range(len(first_slopes)):
        for offset in range(0, first_width, 64):
            intercepts = load_lanes64(first_intercepts, offset)
            state.active_bits[0, offset >> 6] = compare_greater(intercepts, 0.0)
            slopes = load_lanes64(first_slopes, row_index * first_width + offset)
            store_lanes(state.first_slopes, offset, slopes)
            store_lanes(state.gradient, offset, fill_lanes64(0, 0.0))
        for offset in range(0, second_width, 64):
            intercepts = load_lanes64(second_intercepts, offset)
            state.active_bits[1, offset >> 6] = compare_greater(intercepts, 0.0)
            store_lanes(state.second_intercepts, offset, load_lanes64(second_intercepts, offset))
            slopes = load_lanes64(second_slopes, row_index * second_width + offset)
            store_lanes(state.second_slopes, offset, slopes)
        for offset in range(0, jacobian.size, 64):
            store_lanes(state.jacobian, offset, load_lanes64(jacobian, offset))

        for step, node in enumerate(nodes):
            for offset in range(0, first_width, 64):
                preactivations = (
                    load_lanes64(first_intercepts, offset)
                    + load_lanes64(state.first_slopes, offset) * node
                )
                active_bits = compare_greater(preactivations, 0.0)
                changed_bits = active_bits ^ state.active_bits[0, offset >> 6]
                state.active_bits[0, offset >> 6] = active_bits
                while changed_bits:
                    i, sign = _find_changed_unit(changed_bits, active_bits, offset)
                    changed_bits &= changed_bits - 1
                    intercept = sign * first_intercepts[i]
                    _add_scaled_row(
                        state.second_intercepts, 0, intercept, network.second_weights, i
                    )
                    slope = sign * state.first_slopes[i]
                    _add_scaled_row(state.second_slopes, 0, slope, network.second_weights, i)
            for k in range(n_margins):
                state.margins[k] = network.output_bias[k]
            for offset in range(0, second_width, 64):
                preactivations = (
                    load_lanes64(state.second_intercepts, offset)
                    + load_lanes64(state.second_slopes, offset) * node
                )
                active_bits = compare_greater(preactivations, 0.0)
                for k in range(n_margins):
                    output_weights = load_lanes64(network.output_weights, k * second_width + offset)
                    state.margins[k] += sum_lanes(
                        preactivations * fill_lanes64(active_bits, 1.0) * output_weights
                    )
                changed_bits = active_bits ^ state.active_bits[1, offset >> 6]
                state.active_bits[1, offset >> 6] = active_bits
                while changed_bits:
                    j, sign = _find_changed_unit(changed_bits, active_bits, offset)
                    changed_bits &= changed_bits - 1
                    for k in range(n_margins):
                        scale = sign * network.output_weights[k, j]
                        _add_scaled_row(
                            state.jacobian, k, scale, network.second_weights_transposed, j
                        )
            compute_link_gradient(link, targets[row_index], weights[step], state.margins)
            for k in range(n_margins):
                for offset in range(0, first_width, 64):
                    derivatives = load_lanes64(state.jacobian, k * first_width + offset)
                    active_bits = state.active_bits[0, offset >> 6]
                    terms = fill_lanes64(active_bits, state.margins[k]) * derivatives
                    store_lanes(
                        state.gradient, offset, load_lanes64(state.gradient, offset) + terms
                    )
        for offset in range(0, first_width, 64):
            flat_index = row_index * first_width + offset
            store_lanes(first_slopes, flat_index, load_lanes64(state.gradient, offset))


@subroutine
def _find_changed_unit(changed_bits: int, active_bits: int, offset: int) -> tuple[int, float]:
    """Return the index of the lowest changed unit, with 1 if it is now active and -1 if not."""
    bit = np.int64(find_lowest_bit(changed_bits))
    return int(offset + bit), 2.0 * (active_bits >> bit & 1) - 1.0


@subroutine
def _add_scaled_row(
    out: Floats, out_row: int, scale: float, matrix: Floats, matrix_row: int
) -> None:
    """Add `scale * matrix[matrix_row]` to row `out_row` of `out`."""
    width = matrix.shape[1]
    for offset in range(0, width, 64):
        terms = load_lanes64(matrix, matrix_row * width + offset) * scale
        flat_index = out_row * width + offset
        store_lanes(out, flat_index, load_lanes64(out, flat_index) + terms)
