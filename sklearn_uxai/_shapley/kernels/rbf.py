"""Shapley values of a Gaussian (RBF) kernel, which is a product of one factor for each player.

For one support vector, let a be the factors of a row and b those of a background row. The Shapley
value of player j is `a[j] - b[j]` times the integral, for t from 0 to 1, of the product of
`b + t * (a - b)` over the other players. The integrand is a polynomial in t, so Gauss-Legendre
quadrature needs only a few nodes.

Support vectors are processed in *tiles*, with one support vector in each lane of a SIMD vector.
Arrays of factors have the shape (row, player, lane).
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, roots_sh_legendre

from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, kernel, subroutine
from sklearn_uxai._compiled.links import exp
from sklearn_uxai._compiled.vectors import load_lanes32, store_lanes, sum_lanes
from sklearn_uxai._shapley.kernels.permutations import PermutationBlock, add_contributions
from sklearn_uxai._shapley.kernels.reduction import Reduction, reduce_margins
from sklearn_uxai._typing import Floats, Indices

# The support vectors in a tile: one for each lane of `load_lanes32`.
TILE_SIZE = 32
# The log of the largest quadrature error, for an integrand of at most 1.
# tests/explainers/test_kernel_machines.py checks the values against enumeration at this tolerance.
_LOG_TOLERANCE = math.log(1e-10)


class SupportVectorTile(NamedTuple):
    """`TILE_SIZE` support vectors, their weights, and the player of each column."""

    vectors: Floats  # (column, lane)
    weights: Floats  # (margin, lane), zero where the tile is padded
    column_to_player: Indices


class QuadratureRules(NamedTuple):
    """Gauss-Legendre rules on (0, 1). Rule i has i + 1 nodes."""

    nodes: Floats  # (rule, node)
    weights: Floats  # (rule, node)
    limits: Floats  # the largest L1 distance between a and b for which each rule is accurate


@cache
def get_quadrature_rules(n_players: int) -> QuadratureRules:
    """Return the rules from one node up to the number that is exact for `n_players`.

    With n nodes the error is `n!**4 / ((2n + 1) * (2n)!**3)` times a derivative of order 2n. No
    factor exceeds 1, so that derivative is at most the sum of |a - b| to the power 2n.
    """
    n = np.arange(1, (n_players + 1) // 2 + 1)
    nodes, weights = np.zeros((2, len(n), len(n)))
    for rule, n_nodes in enumerate(n):
        nodes[rule, :n_nodes], weights[rule, :n_nodes] = roots_sh_legendre(n_nodes)
    log_error_constants = 4 * gammaln(n + 1) - np.log(2 * n + 1) - 3 * gammaln(2 * n + 1)
    limits = np.exp((_LOG_TOLERANCE - log_error_constants) / (2 * n))
    return QuadratureRules(nodes, weights, np.append(limits[:-1], np.inf))


def compute_factors(tile: SupportVectorTile, rows: Floats, n_players: int) -> Floats:
    """Return the factors of encoded (row, column) `rows`, as (row, player, lane)."""
    factors = allocate_aligned_zeros((len(rows), n_players, TILE_SIZE))
    _write_factors(tile, rows, factors)
    return factors


@kernel
def _write_factors(tile: SupportVectorTile, rows: Floats, factors: Floats) -> None:
    """Write `exp(-squared distance)` over each player's columns to `factors`, which must be 0."""
    for row_index in range(len(rows)):
        row_factors = factors[row_index]
        for column, player in enumerate(tile.column_to_player):
            differences = load_lanes32(tile.vectors, TILE_SIZE * column) - rows[row_index, column]
            exponents = load_lanes32(row_factors, TILE_SIZE * player) - differences * differences
            store_lanes(row_factors, TILE_SIZE * player, exponents)
        for player in range(len(row_factors)):
            for lane in range(TILE_SIZE):
                row_factors[player, lane] = exp(row_factors[player, lane])


@kernel
def add_integrals(
    row_factors: Floats,
    background_factors: Floats,
    background_weights: Floats,
    lane_weights: Floats,
    rules: QuadratureRules,
    workspace: Floats,
    out: Floats,
) -> None:
    """Add one tile's Shapley values to the (row, player) array `out`, summed over the background.

    Each pair of rows uses the smallest rule that is accurate. At each node, the product over the
    other players is a prefix product from a forward pass, times a suffix product from a backward
    pass. `workspace` is (4, player, lane).
    """
    n_entries = row_factors.shape[1] * TILE_SIZE
    differences = workspace[0]
    prefix_products = workspace[1]
    sums = workspace[2]
    distances = workspace[3, 0]
    for row_index in range(len(row_factors)):
        sums[:] = 0.0
        for background_index in range(len(background_factors)):
            b = background_factors[background_index]
            max_distance = 0.0
            rule = 0
            distances[:] = 0.0
            for player in range(len(differences)):
                for lane in range(TILE_SIZE):
                    difference = row_factors[row_index, player, lane] - b[player, lane]
                    differences[player, lane] = difference
                    distances[lane] += abs(difference)
            for distance in distances:
                max_distance = max(max_distance, distance)
            while max_distance > rules.limits[rule]:
                rule += 1
            for node in range(rule + 1):
                t = rules.nodes[rule, node]
                product = load_lanes32(lane_weights, 0) * (
                    background_weights[background_index] * rules.weights[rule, node]
                )
                for offset in range(0, n_entries, TILE_SIZE):
                    lane_differences = load_lanes32(differences, offset)
                    store_lanes(prefix_products, offset, product * lane_differences)
                    product = product * (lane_differences * t + load_lanes32(b, offset))
                product = product * 0.0 + 1.0  # a vector of ones
                for offset in range(n_entries - TILE_SIZE, -1, -TILE_SIZE):
                    terms = load_lanes32(prefix_products, offset) * product
                    store_lanes(sums, offset, terms + load_lanes32(sums, offset))
                    factor = load_lanes32(differences, offset) * t + load_lanes32(b, offset)
                    product = product * factor
        for player in range(len(sums)):
            out[row_index, player] += sum_lanes(load_lanes32(sums, TILE_SIZE * player))


@kernel
def add_permutation_margins(
    row_factors: Floats,
    background_factors: Floats,
    lane_weights: Floats,
    order: Indices,
    suffix_products: Floats,
    margins: Floats,
) -> None:
    """Add one tile's terms to the (row, permutation, step) `margins`.

    Permutations 2i and 2i + 1 start from `background_factors[i]`. At each step, the kernel is the
    row's product over the added players, times the background row's product over the remaining
    players. The latter is computed once for all rows, in the buffer `suffix_products`.
    """
    n_players = row_factors.shape[1]
    for permutation in range(2 * len(background_factors)):
        product = load_lanes32(lane_weights, 0)
        store_lanes(suffix_products, TILE_SIZE * n_players, product)
        for step in range(n_players - 1, -1, -1):
            b = background_factors[permutation // 2]
            product = product * load_lanes32(b, TILE_SIZE * order[permutation, step])
            store_lanes(suffix_products, TILE_SIZE * step, product)
        background_margin = sum_lanes(product)
        for row_index in range(len(row_factors)):
            a = row_factors[row_index]
            step_margins = margins[row_index, permutation]
            product = product * 0.0 + 1.0  # a vector of ones
            step_margins[0] += background_margin
            for step in range(n_players):
                product = product * load_lanes32(a, TILE_SIZE * order[permutation, step])
                step_margins[step + 1] += sum_lanes(
                    product * load_lanes32(suffix_products, TILE_SIZE * (step + 1))
                )


@kernel
def add_margin_contributions(margins: Floats, intercept: Floats, block: PermutationBlock) -> None:
    """Add the marginal contributions to `block`, given (margin, row, permutation, step) margins."""
    for row_index in range(margins.shape[1]):
        block.margin_deltas[:] = 0.0
        for margin_index in range(len(margins)):
            for permutation in range(margins.shape[2]):
                # The first delta then adds the intercept.
                previous_value = -intercept[margin_index]
                for step, value in enumerate(margins[margin_index, row_index, permutation]):
                    block.margin_deltas[margin_index, step, permutation] = value - previous_value
                    previous_value = value
        add_contributions(block, row_index)


@subroutine
def _expand_subset_products(a: Floats, b: Floats, products: Floats) -> None:
    """Expand `products[0]` into one product for each subset, by doubling the list for each player.

    A player that is in the subset contributes its factor from `a`, and any other that from `b`.
    """
    for player in range(len(a)):
        absent_factor = load_lanes32(b, TILE_SIZE * player)
        present_factor = load_lanes32(a, TILE_SIZE * player)
        for offset in range(0, TILE_SIZE << player, TILE_SIZE):
            present_offset = offset + (TILE_SIZE << player)
            store_lanes(products, present_offset, load_lanes32(products, offset) * present_factor)
            store_lanes(products, offset, load_lanes32(products, offset) * absent_factor)


@kernel
def add_subset_margins(
    row_factors: Floats,
    background_factors: Floats,
    lane_weights: Floats,
    workspace: Floats,
    margins: Floats,
) -> None:
    """Add one tile's terms to `margins`, whose shape is (row, background row, margin * subset).

    The players are split into a low and a high half, and `workspace` holds a table of subset
    products for each. The kernel of any subset is then the product of two table entries.
    """
    n_players = row_factors.shape[1]
    low_products = workspace[0]
    high_products = workspace[1]
    n_low = n_players // 2
    for row_index in range(len(row_factors)):
        for background_index in range(len(background_factors)):
            low_products[0] = 1.0
            pair_margins = margins[row_index, background_index]
            flat_index = 0
            _expand_subset_products(
                row_factors[row_index, :n_low],
                background_factors[background_index, :n_low],
                low_products,
            )
            for margin_index in range(len(lane_weights)):
                store_lanes(high_products, 0, load_lanes32(lane_weights, TILE_SIZE * margin_index))
                _expand_subset_products(
                    row_factors[row_index, n_low:],
                    background_factors[background_index, n_low:],
                    high_products,
                )
                for high_subset in range(1 << (n_players - n_low)):
                    for low_subset in range(1 << n_low):
                        pair_margins[flat_index] += sum_lanes(
                            load_lanes32(high_products, TILE_SIZE * high_subset)
                            * load_lanes32(low_products, TILE_SIZE * low_subset)
                        )
                        flat_index += 1


@kernel
def reduce_subsets(
    margins: Floats,
    features: Indices,
    start_row: int,
    start_background_row: int,
    reduction: Reduction,
) -> None:
    """Reduce the `margins` from `add_subset_margins`, for one chunk of rows and background rows."""
    n_players = len(features)
    for player in range(n_players):
        reduction.features[player] = features[player]
    for row_index in range(len(margins)):
        for background_index, pair_margins in enumerate(margins[row_index]):
            reduce_margins(
                reduction,
                pair_margins,
                len(pair_margins) >> n_players,
                n_players,
                start_row + row_index,
                start_background_row + background_index,
            )
