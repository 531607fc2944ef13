"""Checks that a recovered training procedure reproduces the deployed model.

All distances are mean squared differences of outputs. No benchmark sets the limits below:
tests/estimators/test_retraining_procedure.py checks which models they accept and reject.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from sklearn_uxai._typing import Floats

# This and the next two are multiples of the variance across retrained models. For a linear model,
# a fit on other rows from the same distribution has 2.
_TYPICAL_DISTANCE_RATIO = 2.0
# Four times that, so that chance alone, or a few rows more or less, seldom causes an error.
_MAX_DISTANCE_RATIO = 8.0
# Where the parameters are unknown, only a refit that is almost identical confirms them.
_MAX_UNKNOWN_PARAMS_RATIO = 0.01
# The distance allowed for the seed, as a multiple of that between refits with different seeds.
_MAX_SEED_RATIO = 4.0
# Stricter where the parameters are unknown, since a wrong parameter can resemble another seed.
_MAX_UNKNOWN_PARAMS_SEED_RATIO = 1.5
# A solver's tolerance, as a fraction of the variance of the outputs.
_SOLVER_TOLERANCE = 1e-5
# Enough seeds that a model with an unusual seed is seldom far from all of them.
_MAX_REFITS = 6


def _compute_distance(left: Floats, right: Floats) -> float:
    return float(np.square(left - right).mean())


def find_unexplained_distance(
    deployed_outputs: Floats,
    member_outputs: Floats,
    refit: Callable[[int], Floats],
    has_known_params: bool,
) -> tuple[float, float] | None:
    """Return the RMS distance from the deployed model to its refits and its limit, if exceeded.

    `refit(seed)` trains on all rows and returns outputs like `deployed_outputs`. It is called only
    if the members' mean is far from the deployed model, which subsampling bias can also cause.
    """
    member_variance = float(member_outputs.var(axis=0, ddof=1).mean())
    rounding = _SOLVER_TOLERANCE * float(deployed_outputs.var(axis=0).mean())
    rounding += float(np.finfo(np.float32).eps * np.abs(deployed_outputs).max()) ** 2
    distance = _compute_distance(deployed_outputs, member_outputs.mean(axis=0))
    if has_known_params and distance <= _TYPICAL_DISTANCE_RATIO * member_variance + rounding:
        return None
    data_ratio = _MAX_DISTANCE_RATIO if has_known_params else _MAX_UNKNOWN_PARAMS_RATIO
    seed_ratio = _MAX_SEED_RATIO if has_known_params else _MAX_UNKNOWN_PARAMS_SEED_RATIO
    refit_outputs = []
    for seed in range(_MAX_REFITS):
        refit_outputs.append(refit(seed))
        seed_distances = [_compute_distance(*pair) for pair in combinations(refit_outputs, 2)]
        seed_distance = np.mean(seed_distances) if seed_distances else 0.0
        limit = data_ratio * member_variance + seed_ratio * seed_distance + rounding
        distance = min(_compute_distance(deployed_outputs, outputs) for outputs in refit_outputs)
        if distance <= limit:
            return None
        if seed_distances and max(seed_distances) <= rounding:  # the seed has no effect
            break
    return float(np.sqrt(distance)), float(np.sqrt(limit))
