"""The activation functions of dense networks, each with its derivative."""

import math
from collections.abc import Callable

import numpy as np

from sklearn_uxai._compiled.kernel import CompiledFunction, kernel, subroutine
from sklearn_uxai._compiled.links import exp
from sklearn_uxai._typing import Floats

# The codes by which kernels select an activation function.
LINEAR = 0
RELU = 1
TANH = 2
SIGMOID = 3
LEAKY_RELU = 4
ELU = 5
SILU = 6
GELU = 7
# The candidates with which a torch operation is compared, to identify it.
ACTIVATIONS = (LINEAR, RELU, TANH, SIGMOID, LEAKY_RELU, ELU, SILU, GELU)

# The default `negative_slope` of torch's `LeakyReLU`.
_LEAKY_RELU_SLOPE = 0.01
# The Taylor coefficients of expm1 from degree 7 down to 1, which reach float32 precision.
_EXPM1_COEFFICIENTS = tuple(np.float32(1 / math.factorial(power)) for power in range(7, 0, -1))
# The step of the range reduction.
_LOG_2 = np.float32(math.log(2))
# Beyond half of this, tanh rounds to 1 in float32.
_MAX_TANH_ARGUMENT = np.float32(20)
# The exponent field of a float32 has this bias, and starts above this many bits.
_FLOAT32_BIAS = 127
_FLOAT32_MANTISSA_BITS = 23


def _compile_elementwise(function: Callable[[float], tuple[float, float]]) -> CompiledFunction:
    """Wrap a scalar function that returns (value, derivative) in a loop over a matrix.

    Each activation gets a separate loop, so that LLVM can vectorize it.
    """
    scalar_function = subroutine(function)

    def apply_elementwise(bias: Floats, units: Floats, derivatives: Floats) -> None:
        for row_index in range(len(units)):
            row_units = units[row_index]
            row_derivatives = derivatives[min(row_index, len(derivatives) - 1)]
            for j in range(len(row_units)):
                row_units[j], row_derivatives[j] = scalar_function(row_units[j] + bias[j])

    apply_elementwise.__qualname__ += function.__name__  # numba derives symbol names from this
    return subroutine(apply_elementwise)


@_compile_elementwise
def _apply_linear(x: float) -> tuple[float, float]:
    return x, 1.0


@_compile_elementwise
def _apply_relu(x: float) -> tuple[float, float]:
    return (x, 1.0) if x > 0 else (0.0, 0.0)


@subroutine
def _compute_float32_tanh(x: np.float32) -> np.float32:
    """Return `t / (t + 2)` for `t = expm1(2 * x)`, with the range reduction of `links.exp`.

    Every operand is a float32, so that a vector holds twice as many numbers.
    """
    argument = min(max(x + x, -_MAX_TANH_ARGUMENT), _MAX_TANH_ARGUMENT)
    power = np.floor(argument * (np.float32(1) / _LOG_2) + np.float32(0.5))
    remainder = argument - power * _LOG_2
    series = np.float32(0)
    for coefficient in _EXPM1_COEFFICIENTS:
        series = (series + coefficient) * remainder
    scale = np.int32((np.int32(power) + _FLOAT32_BIAS) << _FLOAT32_MANTISSA_BITS).view(np.float32)
    expm1 = scale * series + (scale - np.float32(1))
    return expm1 / (expm1 + np.float32(2))


@_compile_elementwise
def _apply_tanh(x: float) -> tuple[float, float]:
    if isinstance(x, np.float32):
        float32_value = _compute_float32_tanh(x)
        return float32_value, np.float32(1) - float32_value * float32_value
    value = 1.0 - 2.0 / (1.0 + exp(2.0 * x))
    return value, 1.0 - value * value


@_compile_elementwise
def _apply_sigmoid(x: float) -> tuple[float, float]:
    value = 1.0 / (1.0 + exp(-x))
    return value, value * (1.0 - value)


@_compile_elementwise
def _apply_leaky_relu(x: float) -> tuple[float, float]:
    return (x, 1.0) if x > 0 else (_LEAKY_RELU_SLOPE * x, _LEAKY_RELU_SLOPE)


@_compile_elementwise
def _apply_elu(x: float) -> tuple[float, float]:
    derivative = exp(min(x, 0.0))
    return max(x, 0.0) + derivative - 1.0, derivative


@_compile_elementwise
def _apply_silu(x: float) -> tuple[float, float]:
    gate = 1.0 / (1.0 + exp(-x))
    return x * gate, gate * (1.0 + x * (1.0 - gate))


@_compile_elementwise
def _apply_gelu(x: float) -> tuple[float, float]:
    gate = 0.5 + 0.5 * math.erf(x / math.sqrt(2.0))
    return x * gate, gate + x * exp(-0.5 * x * x) / math.sqrt(2.0 * math.pi)


@kernel
def apply_activation(activation: int, bias: Floats, units: Floats, derivatives: Floats) -> None:
    """Replace each row of `units` with `activation(row + bias)`, and write the derivatives.

    A caller that does not need them can pass `derivatives` with one row, which is overwritten.
    """
    if activation == RELU:
        _apply_relu(bias, units, derivatives)
    elif activation == TANH:
        _apply_tanh(bias, units, derivatives)
    elif activation == SIGMOID:
        _apply_sigmoid(bias, units, derivatives)
    elif activation == LEAKY_RELU:
        _apply_leaky_relu(bias, units, derivatives)
    elif activation == ELU:
        _apply_elu(bias, units, derivatives)
    elif activation == SILU:
        _apply_silu(bias, units, derivatives)
    elif activation == GELU:
        _apply_gelu(bias, units, derivatives)
    else:
        _apply_linear(bias, units, derivatives)
