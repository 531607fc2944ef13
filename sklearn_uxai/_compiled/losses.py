"""The loss functions that kernels apply after the link.

Each is a function of the output plus a *shift*, which encodes the row's label. For the squared
error the shift is minus the label. For the log loss it is 0 if the output is the probability of the
row's class, and -1 if it is that of the other class.
"""

import numpy as np

from sklearn_uxai._compiled.kernel import subroutine
from sklearn_uxai._compiled.links import log
from sklearn_uxai._typing import Floats

# The codes by which kernels select a loss.
NO_LOSS = 0
LOG_LOSS = 1
SQUARED_ERROR = 2

# The shifts of a game without a loss. It is an array, so that kernels have one signature.
NO_SHIFTS = np.empty(0)
# Keeps the log loss finite. A float32 model cannot resolve a smaller distance from 1.
MIN_PROBABILITY = 1e-7


@subroutine
def apply_loss(loss: int, shifts: Floats, row_index: int, n_points: int, outputs: Floats) -> None:
    """Replace `outputs[:n_points]`, which belong to one explained row, with their losses."""
    if loss == LOG_LOSS:
        shift = shifts[row_index]
        for i in range(n_points):
            outputs[i] = -log(max(abs(outputs[i] + shift), MIN_PROBABILITY))
    elif loss == SQUARED_ERROR:
        shift = shifts[row_index]
        for i in range(n_points):
            outputs[i] = (outputs[i] + shift) ** 2
