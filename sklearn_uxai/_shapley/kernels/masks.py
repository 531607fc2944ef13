"""Keys and Shapley weights of the failure masks that `leaf_tables.py` defines.

A row's *key* at a split is twice its failure mask, plus 1 if the split sends it right.
"""

import numpy as np
from scipy.special import beta

from sklearn_uxai._compiled.kernel import subroutine
from sklearn_uxai._typing import Floats


@subroutine
def get_child_mask(key: int, branch: int, bit: int) -> int:
    """Return the mask of `key` in the left (0) or right (1) child of a split on `bit`."""
    return key >> 1 | ((key & 1) ^ branch) << bit


def compute_mask_weights(max_bits: int) -> Floats:
    """Return the table whose entry (q, p) is B(p, q + 1), or 0 if p is 0.

    That is the Shapley weight of a feature in a background row's mask of p features, given an
    explained row's mask of q. The weight of a feature in the latter is entry (p, q).
    """
    weights = np.zeros((max_bits + 1, max_bits + 1))
    weights[:, 1:] = beta(np.arange(1, max_bits + 1), np.arange(1, max_bits + 2)[:, None])
    return weights
