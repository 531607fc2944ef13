"""Makes estimated Shapley values sum to the output minus the base value."""

import numpy as np

from sklearn_uxai._typing import Floats

# Members are adjusted together up to this size, at which temporary arrays fit in the CPU cache.
_ENTRIES_PER_CHUNK = 2**13


def distribute_residuals(
    values: Floats, expected_sums: Floats, variances: Floats, tie_tolerance: float
) -> None:
    """Adjust the nonzero `values` in place, so that they sum to `expected_sums`.

    The residual is the difference between the base values of a sample and of the background.
    It is the sum of the features' errors, so it is distributed in proportion to their `variances`.
    """
    step = _ENTRIES_PER_CHUNK // values[0].size + 1
    for start in range(0, len(values), step):
        member_values = values[start : start + step]
        residuals = expected_sums[start : start + step] - member_values.sum(axis=-1)
        is_nonzero = member_values != 0
        is_unexplained = ~is_nonzero.any(axis=-1) & (np.abs(residuals) > tie_tolerance)
        adjustments = variances * (is_nonzero | is_unexplained[..., None])
        total_variances = adjustments.sum(axis=-1)
        scales = residuals / np.where(total_variances > 0, total_variances, np.inf)
        adjustments *= scales[..., None]
        np.add(member_values, adjustments, out=member_values)
