"""Hyperparameters whose effect depends on the number of training rows."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

# A count is rounded up, as repeating the rows would, unless it exceeds an integer by less than
# this. An odd number of rows gives a subsample fraction slightly off the requested one.
_COUNT_TOLERANCE = 0.25


class SizeParam(NamedTuple):
    """How a hyperparameter changes, for a fit on a fraction of the rows to emulate a full fit.

    Attributes
    ----------
    default : float or None
        The value that the library uses if the parameter is None or absent.
    exponent : float
        The power of the fraction by which the value is multiplied.
    min_count : int or None
        The smallest valid value of a parameter that counts rows; None for any other parameter.
    """

    default: float | None = None
    exponent: float = 1.0
    min_count: int | None = None

    def rescale_value(self, value: Any, fraction: float) -> Any:
        """Return `value` for a `fraction` of the rows. A float that is not a count is unchanged."""
        number = self.default if value is None else value
        if isinstance(number, bool) or not isinstance(number, Real) or not float(number) > 0:
            return value
        rescaled = float(number) * fraction**self.exponent
        if self.min_count is None:
            return rescaled
        if not isinstance(number, Integral):  # scikit-learn reads it as a fraction of the rows
            return value
        return max(math.ceil(rescaled - _COUNT_TOLERANCE), self.min_count)


class SubsampleFractions(NamedTuple):
    """A subsample's fractions of the rows and of their weight, which differ for frequencies."""

    rows: float
    weight: float

    def rescale_value(self, size_param: SizeParam, value: Any) -> Any:
        """Return a parameter's value, or a list of candidate values, for the subsample."""
        if isinstance(value, list | tuple | np.ndarray):
            return [self.rescale_value(size_param, candidate) for candidate in value]
        is_count = size_param.min_count is not None
        return size_param.rescale_value(value, self.rows if is_count else self.weight)


# The weight of a penalty, or a threshold, that is compared with a sum over rows.
PENALTY = SizeParam()
# The weight of a sum over rows against a penalty, such as `C`.
INVERSE_PENALTY = SizeParam(exponent=-1.0)
# A number of rows.
ROW_COUNT = SizeParam(min_count=1)

# These names mean the same in scikit-learn and in the libraries that follow it.
CONVENTIONAL_SIZE_PARAMS = {
    "max_df": ROW_COUNT,
    "min_df": ROW_COUNT,
    "min_frequency": ROW_COUNT,
    "min_samples_leaf": ROW_COUNT,
    "min_samples_split": SizeParam(min_count=2),
    "n_neighbors": ROW_COUNT,
}


def select_aliases(
    params: dict[str, Any], size_params: dict[tuple[str, ...], SizeParam]
) -> dict[str, SizeParam]:
    """Key each of `size_params` by its aliases that are set in `params`, or else by the first."""
    return {
        name: size_param
        for aliases, size_param in size_params.items()
        for name in [x for x in aliases if params.get(x) is not None] or aliases[:1]
    }
