"""Measures the background's error for each explained row, from groups of background rows.

`fit` measures that error on typical rows. It is far larger for a row on which a rare interaction
acts, because a few background rows then decide a value. Solving the row against each group
separately gives the same values, and shows that.

tests/estimators/test_few_events.py checks the coverage that results.
"""

import numpy as np

from sklearn_uxai._background.base import N_GROUPS
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.solver import compute_student_factor
from sklearn_uxai._shapley.backends.base import Backend
from sklearn_uxai._typing import Floats

# A variance from so few groups is itself uncertain.
_STUDENT_VARIANCE_FACTOR = float(compute_student_factor(N_GROUPS - 1)) ** 2


def solve_by_groups(backends: list[Backend], batch: Batch, values: Floats) -> Floats:
    """Write the backends' exact `values`, and return the excess variance of one background draw.

    The excess is what the groups show beyond the variance that `fit` measured. It has the shape
    (row, output, feature), and is for the sum of the members with `Game.measured_weights`.
    """
    member_weights = batch.game.measured_weights
    deviations = np.zeros((N_GROUPS, *values.shape[1:]))
    for backend in backends:
        members = backend.member_indices
        group_weights, group_backends = backend.background_groups
        group_values = np.empty((N_GROUPS, len(members), *values.shape[1:]))
        for group_index, group_backend in enumerate(group_backends):
            group_backend.write_exact_values(batch, values)
            group_values[group_index] = values[members]
            values[members] = 0
        member_values = np.einsum("g,gm...->m...", group_weights, group_values)
        values[members] = member_values
        scales = group_weights * np.sqrt(len(backend.background_selection.rows))
        group_values -= member_values
        deviations += np.einsum("g,m,gm...->g...", scales, member_weights[members], group_values)
    draw_variance = np.einsum("g...,g...->...", deviations, deviations) * N_GROUPS / (N_GROUPS - 1)
    measured_values = np.einsum("m,m...->...", member_weights, values)
    draw_variance -= batch.game.background.estimate_variance(measured_values, n_draws=1)
    return _STUDENT_VARIANCE_FACTOR * draw_variance.clip(min=0)
