"""Coalition values of a linear model with a link, such as a logistic regression's probability.

Each player adds a separate *term* to each margin, so no masked row has to be built. Arrays of
terms have the shape (row, margin, player).
"""

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import kernel
from sklearn_uxai._shapley.kernels.reduction import Reduction, reduce_margins
from sklearn_uxai._typing import Floats, Indices


@kernel
def write_terms(
    coefficients: Floats,
    column_to_player: NDArray[np.uintp],
    rows: Floats,
    origin: Floats,
    terms: Floats,
) -> None:
    """Sum the entries of `rows - origin`, times their coefficients, into each player's `terms`."""
    is_one_to_one = True
    for j in range(len(column_to_player)):
        is_one_to_one &= np.intp(column_to_player[j]) == j
    for row_index in range(len(rows)):
        for margin_index in range(len(coefficients)):
            row = rows[row_index]
            row_terms = terms[row_index, margin_index]
            margin_coefficients = coefficients[margin_index]
            if is_one_to_one:  # this loop vectorizes; adding 0 turns a product of -0 into 0
                for j in range(len(row)):
                    row_terms[j] = margin_coefficients[j] * (row[j] - origin[j]) + 0.0
            else:
                for player in range(len(row_terms)):
                    row_terms[player] = 0.0
                for j in range(len(row)):
                    row_terms[column_to_player[j]] += margin_coefficients[j] * (row[j] - origin[j])


@kernel
def enumerate_pairs(
    terms: Floats,
    background_terms: Floats,
    background_margins: Floats,
    features: Indices,
    margins: Floats,
    reduction: Reduction,
) -> None:
    """Compute and reduce the margins of all coalitions, for each (row, background row) pair.

    The empty coalition has the background row's margin. Each player whose terms differ doubles
    the list of margins, by appending a copy with that difference added. `margins` is the buffer
    for one pair's lists, and `features` maps players to their indices in `reduction.out`.
    """
    n_rows, n_margins, n_players = terms.shape
    for row_index in range(n_rows):
        for background_index in range(len(background_terms)):
            n_differing = 0
            for player in range(n_players):
                is_different = False
                for margin_index in range(n_margins):
                    is_different |= (
                        terms[row_index, margin_index, player]
                        != background_terms[background_index, margin_index, player]
                    )
                reduction.features[n_differing] = player
                n_differing += is_different
            for margin_index in range(n_margins):
                without_player = margins[margin_index << n_differing :]
                without_player[0] = background_margins[background_index, margin_index]
                for bit in range(n_differing):
                    player = reduction.features[bit]
                    with_player = without_player[1 << bit :]
                    difference = (
                        terms[row_index, margin_index, player]
                        - background_terms[background_index, margin_index, player]
                    )
                    for subset in range(1 << bit):
                        with_player[subset] = without_player[subset] + difference
            for bit in range(n_differing):
                reduction.features[bit] = features[reduction.features[bit]]
            reduce_margins(reduction, margins, n_margins, n_differing, row_index, background_index)
