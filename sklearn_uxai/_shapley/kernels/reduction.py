"""Reduces the values of all coalitions of a (row, background row) pair to Shapley values.

Every kernel that enumerates coalitions ends here, so a new quantity needs only a new function in
this module. A coalition is indexed by its bitmask over the players on which the two rows differ.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import beta

from sklearn_uxai._compiled.kernel import subroutine
from sklearn_uxai._compiled.links import apply_link, precompute_softmax
from sklearn_uxai._compiled.losses import NO_LOSS, NO_SHIFTS, apply_loss
from sklearn_uxai._compiled.vectors import count_bits
from sklearn_uxai._typing import Floats, Indices

# The values of `Reduction.kind`, which determine the contents of `Reduction.out`.
VALUES = 0  # Shapley values, as (row, bin, output, feature)
PAIRS = 1  # interaction values, as (row, bin, output, pair of features)
MARGINS = 2  # the margins of all coalitions, as (row, bin, margin, coalition)


class KernelInputs(NamedTuple):
    """Explained rows as an extracted model's input, and what to compute from their margins."""

    encoded: Any  # (column, row); only a linear model's can be sparse
    targets: Indices  # (row, output)
    loss: int
    loss_shifts: Floats  # (row,), or empty without a loss

    def take(self, rows: Indices | slice) -> "KernelInputs":
        """Return the inputs of some of the rows."""
        shifts = self.loss_shifts if self.loss == NO_LOSS else self.loss_shifts[rows]
        return KernelInputs(self.encoded[:, rows], self.targets[rows], self.loss, shifts)


class Reduction(NamedTuple):
    """What to compute for (row, background row) pairs, the output array, and buffers."""

    kind: int
    link: int
    curve: Floats
    targets: Indices  # (row, output)
    bins: Indices  # for each background row, its index on axis 1 of `out`
    weights: Floats  # of the background rows
    out: Floats
    features: Indices  # the features on which the current pair differs; -1 for padding
    values: Floats  # of the pair's coalitions: bit i of an index is set if `features[i]` is present
    weight_table: Floats  # from `compute_coalition_weights`
    player_sums: Floats  # each player's weighted sum over the coalitions that contain it
    loss: int = NO_LOSS
    loss_shifts: Floats = NO_SHIFTS  # (row,)


@cache
def compute_coalition_weights(max_players: int) -> Floats:
    """Return a table whose entry `2**k + S` is the weight of coalition S in a game of k players."""
    tables = [np.zeros(2)]
    coalition_sizes = np.zeros(1, np.uint8)
    for k in range(1, max_players + 1):
        coalition_sizes = np.concatenate([coalition_sizes, coalition_sizes + 1])
        # The Shapley weights of the sizes s - 1 and s sum to the beta function B(s, k - s).
        s = np.arange(1, k)
        weights_by_size = np.concatenate([[0], beta(s, k - s), [0]])
        tables.append(weights_by_size[coalition_sizes])
    return np.concatenate(tables)


@subroutine
def reduce_margins(
    reduction: Reduction,
    margins: Floats,
    n_margins: int,
    n_players: int,
    row_index: int,
    background_index: int,
) -> None:
    """Apply the link to the flattened (margin, coalition) `margins`, and reduce each output."""
    if reduction.kind == MARGINS:
        out = reduction.out[row_index, reduction.bins[background_index]]
        _expand_margins(reduction, margins, n_players, out)
        return
    n_outputs = reduction.targets.shape[1]
    n_coalitions = 1 << n_players
    values = reduction.values
    link = precompute_softmax(reduction.link, n_outputs, margins, n_margins, n_coalitions, values)
    for output_index in range(n_outputs):
        target = reduction.targets[row_index, output_index]
        apply_link(link, reduction.curve, target, margins, n_margins, n_coalitions, values)
        apply_loss(reduction.loss, reduction.loss_shifts, row_index, n_coalitions, values)
        reduce_values(reduction, n_players, row_index, background_index, output_index)


@subroutine
def _expand_margins(reduction: Reduction, margins: Floats, n_players: int, out: Floats) -> None:
    """Write the margins of the coalitions of all features, given those of the differing players."""
    source_indices = out[-1]  # serves as a buffer, since the last margin is written last
    n_coalitions = 1
    feature = 0
    source_indices[0] = 0
    while n_coalitions < len(source_indices):
        feature_bit = 0
        for player in range(n_players):
            feature_bit |= (reduction.features[player] == feature) << player
        for subset in range(n_coalitions):
            source_indices[n_coalitions + subset] = source_indices[subset] + feature_bit
        n_coalitions *= 2
        feature += 1
    for margin_index in range(len(out)):
        for subset in range(n_coalitions):
            flat_index = (margin_index << n_players) + np.intp(source_indices[subset])
            out[margin_index, subset] = margins[np.uintp(flat_index)]


@subroutine
def get_pair_index(feature_index: int, other_feature_index: int, n_pairs: int) -> int:
    """Return the index of an unordered pair of features, in the order of `np.triu_indices`."""
    i = min(feature_index, other_feature_index)
    j = max(feature_index, other_feature_index)
    n_features = np.intp(np.sqrt(2 * n_pairs)) + 1
    return int(i * (2 * n_features - i - 1) // 2 + j - i - 1)


@subroutine
def _reduce_to_interactions(
    reduction: Reduction, n_players: int, weight: float, out: Floats
) -> None:
    """Add `weight` times the Shapley interaction value of each pair of players to `out`.

    That value is the sum of `m(S) / (|S| - 1)` over the coalitions S that contain the pair, where
    m is the Möbius transform of `reduction.values`. The transform and the sums are done in place.
    """
    values = reduction.values
    features = reduction.features
    n_coalitions = 1 << n_players
    for player in range(n_players):
        for start in range(0, n_coalitions, 2 << player):
            without_player = values[start:]
            with_player = values[start + (1 << player) :]
            for i in range(1 << player):
                with_player[i] -= without_player[i]
    for subset in range(n_coalitions):
        values[subset] *= weight / max(count_bits(subset) - 1, 1)
    for player in range(n_players):
        for start in range(0, n_coalitions, 2 << player):
            without_player = values[start:]
            with_player = values[start + (1 << player) :]
            for i in range(1 << player):
                without_player[i] += with_player[i]
    for i in range(n_players):
        for j in range(i * (features[i] >= 0)):  # empty if player i is padding
            if features[j] >= 0:
                out[get_pair_index(features[i], features[j], len(out))] += values[1 << i | 1 << j]


@subroutine
def reduce_values(
    reduction: Reduction,
    n_players: int,
    row_index: int,
    background_index: int,
    output_index: int,
) -> None:
    """Add one pair's Shapley values to `reduction.out`, overwriting `reduction.values`.

    A player's value is a weighted sum over the coalitions that contain it, plus a constant that is
    common to all players and follows from efficiency. The upper half of the array gives the last
    player's sum, and adding it to the lower half eliminates that player. All sums together
    therefore cost O(2**n_players).
    """
    if reduction.kind == PAIRS:
        weight = reduction.weights[background_index]
        out = reduction.out[row_index, reduction.bins[background_index], output_index]
        _reduce_to_interactions(reduction, n_players, weight, out)
        return
    values = reduction.values
    n_coalitions = 1 << n_players
    empty_value = values[0]
    weights = reduction.weight_table[n_coalitions:]
    residual = values[n_coalitions - 1] - empty_value
    for subset in range(n_coalitions):
        values[subset] = (values[subset] - empty_value) * weights[subset]
    for player in range(n_players - 1, -1, -1):
        n_coalitions >>= 1
        with_player = values[n_coalitions:]
        player_sum = 0.0
        for subset in range(n_coalitions):
            player_sum += with_player[subset]
            values[subset] += with_player[subset]
        reduction.player_sums[player] = player_sum
        residual -= player_sum
    out = reduction.out[row_index, reduction.bins[background_index], output_index]
    for player in range(n_players):
        if reduction.features[player] >= 0:
            value = reduction.player_sums[player] + residual / n_players
            out[np.uintp(reduction.features[player])] += reduction.weights[background_index] * value
