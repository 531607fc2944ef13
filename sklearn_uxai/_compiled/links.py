"""The link functions, which map a model's margins to its predictions."""

import math

import numpy as np

from sklearn_uxai._compiled.kernel import kernel, subroutine
from sklearn_uxai._compiled.vectors import float_from_bits, float_to_bits
from sklearn_uxai._typing import Floats

# The codes by which kernels select a link.
IDENTITY = 0
LOGISTIC = 1
SOFTMAX = 2
EXPONENTIAL = 3
# The links that `compute_link_gradient` supports.
DIFFERENTIABLE_LINKS = (IDENTITY, LOGISTIC, SOFTMAX, EXPONENTIAL)
# A model whose link is unknown can be extracted for its margins only.
UNKNOWN = 4
# Links without a gradient: each class's logistic, `margin**2`, `margin * abs(margin)`,
# `-exp(margin)`, `exp(-exp(margin))`, and the normal distribution function.
ONE_VS_REST = 5
SQUARE = 6
SIGNED_SQUARE = 7
NEGATIVE_EXPONENTIAL = 8
GUMBEL = 9
NORMAL = 10
# Calibration links, which have no gradient and take a `curve`. Kernels rely on their order.
# For these two, `curve` is the slope and the intercept of an outer logistic function.
LOGISTIC_TWICE = 11
LOGISTIC_OF_LOGIT = 12
# For these two, `curve` is a lookup table from `create_table_curve`.
TABLE = 13
LOGISTIC_TABLE = 14

# The `curve` of the other links. It is an array, so that kernels have one signature.
NO_CURVE = np.empty(0)
# The number of equal-width cells that index a table's knots, which keeps the linear search short.
_N_CELLS = 2048

# The Taylor coefficients of exp up to degree 11, for a relative error of 1e-13 after reduction.
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12))
# The step of the range reduction in `exp`.
_LOG_2 = math.log(2)
# The series of `2 * atanh(s) / s` in `s**2`, up to degree 7, for an error of 1e-13 in `log`.
_ATANH_COEFFICIENTS = tuple(2 / (2 * power + 1) for power in range(8))
# `log` scales its argument by a power of 2 to lie between this number and its reciprocal.
_SQRT_HALF = math.sqrt(0.5)
# Keeps the result of `exp` a finite, normal float64, whose limits are near -708 and 709.
_MAX_EXP_ARGUMENT = 700.0
# The exponent field of a float64 has this bias.
_EXPONENT_BIAS = 1023
# The exponent field of a float64 starts above this many bits.
_MANTISSA_BITS = 52

# scikit-learn's calibration clips probabilities to this distance from 0 and 1 before the logit.
_EPSILON = float(np.finfo(np.float64).eps)
# Odds below this are a probability of 0 with rounding error.
_MIN_ODDS = 1e-11
# Odds above this are a probability of 1 with rounding error.
_MAX_ODDS = 1e11


@subroutine
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Evaluate ascending `coefficients` four at a time, for less latency than Horner's rule."""
    square = x * x
    total = 0.0
    for i in range(len(coefficients) - 4, -1, -4):
        low_terms = coefficients[i] + coefficients[i + 1] * x
        high_terms = coefficients[i + 2] + coefficients[i + 3] * x
        block = low_terms + high_terms * square
        total = block if i == len(coefficients) - 4 else total * (square * square) + block
    return total


@subroutine
def exp(x: float) -> float:
    """Return exp(x) with a relative error of 1e-13. Unlike the C library's, it vectorizes.

    Range reduction writes x as `power * log(2) + remainder`. The result is a Taylor polynomial of
    the remainder, times `2**power`, which is built directly from its bits.
    """
    x = min(max(x, -_MAX_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    power = np.floor(x * (1 / _LOG_2) + 0.5)
    remainder = x - power * _LOG_2
    total = _evaluate_polynomial(_TAYLOR_COEFFICIENTS, remainder)
    return total * float_from_bits((np.int32(power) + _EXPONENT_BIAS) << _MANTISSA_BITS)


@subroutine
def log(x: float) -> float:
    """Return the logarithm of a positive, normal `x`. Unlike the C library's, it vectorizes.

    The bits of x give `2**power * m`, with m near 1, and `log(m) = 2 * atanh((m - 1) / (m + 1))`.
    """
    bits = float_to_bits(x)
    power = np.int32((bits - float_to_bits(_SQRT_HALF)) >> 32) >> np.int32(_MANTISSA_BITS - 32)
    mantissa = float_from_bits(bits - (np.int64(power) << _MANTISSA_BITS))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return np.int32(power) * _LOG_2 + ratio * _evaluate_polynomial(_ATANH_COEFFICIENTS, ratio**2)


@subroutine
def _apply_calibration(
    link: int, curve: Floats, margins: Floats, n_points: int, out: Floats
) -> None:
    """Write the calibrated probabilities of the positive class to `out[:n_points]`.

    Depending on `link`, the input of `curve` is the margin, its logistic or its logit.
    """
    if link == LOGISTIC_OF_LOGIT:
        for i in range(n_points):
            # The margin is a probability. Restore 0 and 1, and clip them as scikit-learn does.
            odds = margins[i] / max(1.0 - margins[i], _EPSILON)
            out[i] = math.log(
                _EPSILON if odds < _MIN_ODDS else 1 / _EPSILON if odds > _MAX_ODDS else odds
            )
    else:
        for i in range(n_points):
            out[i] = margins[i] if link == TABLE else 1.0 / (1.0 + exp(-margins[i]))
    if link <= LOGISTIC_OF_LOGIT:
        for i in range(n_points):
            out[i] = 1.0 / (1.0 + exp(-curve[0] * out[i] - curve[1]))
        return
    n_knots = (len(curve) - _N_CELLS) // 3
    knots = curve[_N_CELLS:]
    knot_values = curve[_N_CELLS + n_knots :]
    slopes = curve[-n_knots:]
    min_knot = knots[0]
    max_knot = knots[n_knots - 1]
    cells_per_unit = (_N_CELLS - 1) / (max_knot - min_knot)
    for i in range(n_points):
        x = min(max(out[i], min_knot), max_knot)
        knot_index = np.uintp(np.intp(curve[np.uintp(np.intp((x - min_knot) * cells_per_unit))]))
        while knots[knot_index + np.uintp(1)] < x:
            knot_index += np.uintp(1)
        out[i] = knot_values[knot_index] + slopes[knot_index] * (x - knots[knot_index])


def create_table_curve(knots: Floats, knot_values: Floats) -> Floats:
    """Pack a function that is linear between increasing `knots`, and constant outside them.

    The result concatenates a cell index, the knots, their values and the slopes. The index holds
    the last knot before each of `_N_CELLS` equal-width cells, which avoids a binary search.
    """
    cell_knot_indices = np.searchsorted(knots, np.linspace(knots[0], knots[-1], _N_CELLS)) - 1
    slopes = np.append(np.diff(knot_values) / np.diff(knots), 0)
    return np.concatenate([cell_knot_indices.clip(min=0), knots, knot_values, slopes])


@subroutine
def precompute_softmax(
    link: int, n_targets: int, margins: Floats, n_margins: int, n_points: int, buffer: Floats
) -> int:
    """Apply a softmax link in place if there are several targets, so that it is computed once.

    `margins` is (n_margins, n_points), flattened. Return the link that remains to be applied.
    """
    if link != SOFTMAX or n_targets == 1:
        return link
    for i in range(n_points):  # a slice assignment would take long to compile
        buffer[i] = -np.inf
    for margin_index in range(n_margins):
        class_margins = margins[margin_index * n_points :]
        for i in range(n_points):
            buffer[i] = max(buffer[i], class_margins[i])
    for margin_index in range(n_margins):
        class_margins = margins[margin_index * n_points :]
        for i in range(n_points):
            class_margins[i] = exp(class_margins[i] - buffer[i])
    for i in range(n_points):
        buffer[i] = 0.0
    for margin_index in range(n_margins):
        class_margins = margins[margin_index * n_points :]
        for i in range(n_points):
            buffer[i] += class_margins[i]
    for margin_index in range(n_margins):
        class_margins = margins[margin_index * n_points :]
        for i in range(n_points):
            class_margins[i] /= buffer[i]
    return IDENTITY


@kernel
def apply_link(
    link: int,
    curve: Floats,
    target: int,
    margins: Floats,
    n_margins: int,
    n_points: int,
    out: Floats,
) -> None:
    """Write the outputs for class `target` to `out[:n_points]`.

    `margins` is (n_margins, n_points), flattened. If `n_margins` is 1, the margin is that of
    target 1, and target 0 gets its negation.
    """
    if link == LOGISTIC:
        sign = -1.0 if target else 1.0
        for i in range(n_points):
            out[i] = 1.0 / (1.0 + exp(sign * margins[i]))
    elif link == SOFTMAX:
        target_margins = margins[target * n_points :]
        for i in range(n_points):
            out[i] = 1.0
        for margin_index in range(n_margins):
            if margin_index != target:
                class_margins = margins[margin_index * n_points :]
                for i in range(n_points):
                    out[i] += exp(class_margins[i] - target_margins[i])
        for i in range(n_points):
            out[i] = 1.0 / out[i]
    elif link in (EXPONENTIAL, NEGATIVE_EXPONENTIAL):
        sign = 1.0 if link == EXPONENTIAL else -1.0
        for i in range(n_points):
            out[i] = sign * exp(margins[i])
    elif link == ONE_VS_REST:
        target_margins = margins[target * n_points :]
        for i in range(n_points):
            out[i] = 1.0 / (1.0 + exp(-target_margins[i]))
    elif link in (SQUARE, SIGNED_SQUARE):
        for i in range(n_points):
            out[i] = margins[i] * (margins[i] if link == SQUARE else abs(margins[i]))
    elif link == GUMBEL:
        for i in range(n_points):
            out[i] = exp(-exp(margins[i]))
    elif link == NORMAL:
        for i in range(n_points):
            out[i] = 0.5 * math.erfc(-_SQRT_HALF * margins[i])
    elif link >= LOGISTIC_TWICE:
        _apply_calibration(link, curve, margins, n_points, out)
        for i in range(n_points * (target == 0)):  # only for the negative class
            out[i] = 1.0 - out[i]
    else:
        # The identity link: the target's margin, or the single margin, negated for target 0.
        target_margins = margins[target * n_points * (n_margins > 1) :]
        sign = 1 - 2 * (n_margins + target == 1)
        for i in range(n_points):
            out[i] = sign * target_margins[i]


@subroutine
def compute_link_gradient(link: int, target: int, weight: float, margins: Floats) -> None:
    """Overwrite one row's `margins` with `weight` times the gradient of output `target`."""
    sign = 1.0 if target else -1.0
    if link == LOGISTIC:
        odds = exp(-abs(margins[0]))
        margins[0] = weight * sign * odds / (1.0 + odds) ** 2
    elif link == EXPONENTIAL:
        margins[0] = weight * exp(margins[0])
    elif link == SOFTMAX:
        max_margin = margins[0]
        normalizer = 0.0
        for margin in margins:
            max_margin = max(max_margin, margin)
        for k in range(len(margins)):
            margins[k] = exp(margins[k] - max_margin)
            normalizer += margins[k]
        target_probability = margins[target] / normalizer
        for k in range(len(margins)):
            margins[k] = weight * target_probability * ((k == target) - margins[k] / normalizer)
    else:
        for k in range(len(margins)):
            margins[k] = weight * (sign if len(margins) == 1 else k == target)
