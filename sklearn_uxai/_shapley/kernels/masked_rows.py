"""Lists the masked rows that a black-box model must predict, and attributes its outputs.

A feature with the same value in the row and the background row cannot change the output. Only the
others, which `is_different` marks, cost a prediction. The model's outputs have the shape
(masked row, output), in the order in which the masked rows were listed.

A *draw* is an antithetic pair: a permutation and its reverse, or a coalition and its complement.
Those of draw i have the indices 2i and 2i + 1.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import kernel
from sklearn_uxai._shapley.kernels.reduction import Reduction, reduce_values
from sklearn_uxai._typing import Floats, Indices, Mask


class MaskedRowCalls(NamedTuple):
    """The masked rows to predict, with one entry for each in every array."""

    rows: Indices  # the explained row
    draws: Indices  # the permutation or coalition: 2i or 2i + 1 for draw i
    steps_or_toggles: (
        Indices  # the permutation's step, or the coalition's toggled feature (-1 for none)
    )


@kernel
def mark_subsets(
    is_different: Mask, pair_indices: Indices, subsets: Indices, is_present: Mask
) -> None:
    """Expand `subsets`, bitmasks over each pair's differing features, into rows of `is_present`."""
    for i in range(len(pair_indices)):
        bits = subsets[i]
        is_player_different = is_different[pair_indices[i]]
        for player in range(len(is_player_different)):
            is_present[i, player] = bits & is_player_different[player]
            bits >>= np.intp(is_player_different[player])


@kernel
def reduce_pairs(
    is_different: Mask,
    rows: Indices,
    background_outputs: Floats,
    masked_outputs: Floats,
    row_outputs: Floats,
    reduction: Reduction,
) -> None:
    """Reduce the coalition values of each (row, background row) pair.

    `background_outputs` and `row_outputs` are the values of each pair's empty and full coalition.
    `masked_outputs` concatenates the values of the other coalitions, in bitmask order.
    """
    offset = 0
    for pair, row_index in enumerate(rows):
        n_differing = 0
        for player in range(is_different.shape[1]):
            reduction.features[n_differing] = player
            n_differing += is_different[pair, player]
        full_subset = (1 << n_differing) - 1
        for output_index in range(row_outputs.shape[1] if n_differing else 0):  # skips equal rows
            reduction.values[0] = background_outputs[pair, output_index]
            reduction.values[full_subset] = row_outputs[pair, output_index]
            for subset in range(1, full_subset):
                reduction.values[subset] = masked_outputs[offset + subset - 1, output_index]
            reduce_values(reduction, n_differing, row_index, pair, output_index)
        offset += max(full_subset - 1, 0)


@kernel
def list_steps(
    is_different: Mask, order: NDArray[np.int32], calls: MaskedRowCalls, added_players: Indices
) -> None:
    """List each permutation's steps that change the masked row, and the player that each adds.

    `is_different` is (row, draw, feature). The last such step gives the explained row, so it is
    in `added_players` but not in `calls`. To avoid a branch, every step is written, and the next
    step overwrites one that changes nothing.
    """
    n_calls = 0
    n_added = 0
    for row_index in range(len(is_different)):
        for permutation in range(len(order)):
            is_player_different = is_different[row_index, permutation // 2]
            n_remaining = 0
            step = 0
            for player in range(len(is_player_different)):
                n_remaining += is_player_different[player]
            while n_remaining:
                player = np.uint32(order[permutation, step])
                calls.rows[n_calls] = row_index
                calls.draws[n_calls] = permutation
                calls.steps_or_toggles[n_calls] = step
                added_players[n_added] = player
                n_remaining -= is_player_different[player]
                n_added += is_player_different[player]
                n_calls += is_player_different[player] & (n_remaining > 0)
                step += 1


@kernel
def mark_steps(
    rank: NDArray[np.int32], permutations: Indices, steps: Indices, is_present: Mask
) -> None:
    """Write to `is_present[i]` the players that `permutations[i]` adds up to step `steps[i]`."""
    for i in range(len(permutations)):
        player_steps = rank[permutations[i]]
        last_step = steps[i]
        for player in range(len(player_steps)):
            is_present[i, player] = player_steps[player] <= last_step


@kernel
def add_step_contributions(
    n_steps: Indices,
    added_players: Indices,
    background_outputs: Floats,
    masked_outputs: Floats,
    row_outputs: Floats,
    contributions: Floats,
) -> None:
    """Add the marginal contributions of the steps from `list_steps`, averaged over each draw.

    `n_steps` is (row, draw), `background_outputs` is (row, draw, output), and `contributions` is
    (row, draw, output, feature).
    """
    for output_index in range(row_outputs.shape[1]):
        call = 0
        n_added = 0
        for row_index in range(len(n_steps)):
            for permutation in range(2 * n_steps.shape[1]):
                previous_output = background_outputs[row_index, permutation // 2, output_index]
                step_count = n_steps[row_index, permutation // 2]
                draw_contributions = contributions[row_index, permutation // 2, output_index]
                for step in range(step_count):
                    is_last = step == step_count - 1
                    step_output = (
                        row_outputs[row_index, output_index]
                        if is_last
                        else masked_outputs[call, output_index]
                    )
                    player = np.uintp(added_players[n_added])
                    draw_contributions[player] += (step_output - previous_output) / 2
                    previous_output = step_output
                    call += not is_last
                    n_added += 1


@kernel
def list_toggles(is_requested: Mask, calls: MaskedRowCalls) -> int:
    """List each coalition, followed by a copy for each requested feature with that one toggled.

    `is_requested` is (row, draw, feature). A draw without a requested feature lists nothing.
    Return the number of entries in `calls`.
    """
    n_calls = 0
    for row_index in range(len(is_requested)):
        for coalition in range(2 * is_requested.shape[1]):
            is_player_requested = is_requested[row_index, coalition // 2]
            start = n_calls
            calls.steps_or_toggles[n_calls] = -1
            n_calls += 1
            for player in range(len(is_player_requested)):
                calls.steps_or_toggles[min(n_calls, len(calls.steps_or_toggles) - 1)] = player
                n_calls += is_player_requested[player]
            if n_calls == start + 1:
                n_calls = start
            for call in range(start, n_calls):
                calls.rows[call] = row_index
                calls.draws[call] = coalition
    return n_calls


def mark_toggles(
    coalitions: Mask, coalition_indices: Indices, toggled_players: Indices, is_present: Mask
) -> None:
    """Write the coalitions from `list_toggles` to `is_present`, with their toggles applied."""
    # The default mode would copy through a temporary buffer.
    coalitions.take(coalition_indices, axis=0, out=is_present, mode="clip")
    _toggle_players(toggled_players, is_present)


@kernel
def _toggle_players(toggled_players: Indices, is_present: Mask) -> None:
    """Invert one entry in each row of `is_present`, or none where `toggled_players` is -1."""
    for i, player in enumerate(toggled_players):
        is_present[i, np.uintp(max(player, 0))] ^= player >= 0


@kernel
def add_toggle_contributions(
    coalitions: Mask, calls: MaskedRowCalls, outputs: Floats, contributions: Floats
) -> None:
    """Add each toggled feature's marginal contribution, averaged over a draw's two coalitions."""
    for output_index in range(outputs.shape[1]):
        untoggled_output = 0.0
        for call in range(len(outputs)):
            coalition = np.uintp(calls.draws[call])
            player = calls.steps_or_toggles[call]
            if player < 0:
                untoggled_output = outputs[call, output_index]
                continue
            row_index = np.uintp(calls.rows[call])
            feature = np.uintp(player)
            # 0.5 if the toggle adds the feature, and -0.5 if it removes the feature.
            weight = 0.5 - coalitions[coalition, feature]
            contribution = weight * (outputs[call, output_index] - untoggled_output)
            contributions[row_index, coalition >> np.uintp(1), output_index, feature] += (
                contribution
            )
