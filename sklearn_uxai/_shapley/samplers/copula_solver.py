"""The solver for conditional values, whose standard error includes that of fitting the copula.

The background is a finite sample, and it enters a value twice: through the fitted copula, and as
the rows that are conditioned. A small, fixed set of draws measures both errors for each row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.utils import gen_batches

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Estimate, compute_student_factor
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._shapley.efficiency import distribute_residuals
from sklearn_uxai._shapley.samplers.base import Precision
from sklearn_uxai._shapley.samplers.copula_imputation import CopulaImputer
from sklearn_uxai._shapley.samplers.iid import (
    IndependentSampler,
    IndependentSolver,
    PermutationSampler,
    draw_permutation_coalitions,
)
from sklearn_uxai._shapley.samplers.imputation import CoalitionDraws, MarginalImputer
from sklearn_uxai._typing import Floats, Indices

# The copula is refitted to this many Bayesian bootstrap samples of the background.
# benchmarks/conditional.py checks the coverage that results from this and the next two constants.
_N_BOOTSTRAP_FITS = 24
# Each refit is compared with the fit on this many background rows, with two permutations for each.
_ROWS_PER_FIT = 4
# Those few rows make the variance noisier than the number of refits suggests.
_DEGREES_OF_FREEDOM = _N_BOOTSTRAP_FITS // 2
# A resampled weight is at least this multiple of the original, so that no value loses its rank.
_MIN_WEIGHT_RATIO = 1e-3
# Distinguishes these draws from those of the imputer's surrogate.
_BOOTSTRAP_SUBSTREAM = 1


@dataclass(frozen=True)
class CopulaSolver(IndependentSolver):
    """Samples conditional values, which sum to the output minus the base value.

    Attributes
    ----------
    pilot_imputers : list of CopulaImputer
        That of the fitted copula, and then one for each bootstrap sample.
    pilot_draws : CoalitionDraws
        Consecutive pairs of them share a background row.
    """

    pilot_imputers: list[CopulaImputer]
    pilot_draws: CoalitionDraws

    @classmethod
    def from_game(
        cls,
        game: Game,
        sampler_factory: Callable[[Batch, MarginalImputer], IndependentSampler],
        precision: Precision,
    ) -> Self:
        """Fit the copula to the background, and to bootstrap samples of it."""
        imputer = CopulaImputer(game)
        rng = RandomStream.GAUSSIAN_IMPUTATION.create_generator(game.seed, _BOOTSTRAP_SUBSTREAM)
        copulas = [imputer.copula]
        counts = game.background.weights * imputer.n_effective_rows
        for _ in range(_N_BOOTSTRAP_FITS):
            weights = np.maximum(rng.gamma(counts), _MIN_WEIGHT_RATIO * counts)
            copulas.append(imputer.copula.with_weights(weights / weights.sum()))
        n_rows = _N_BOOTSTRAP_FITS * _ROWS_PER_FIT
        pilot_draws = CoalitionDraws(
            game.background.draw_indices(rng.random(n_rows)).repeat(2),
            draw_permutation_coalitions(rng, 2 * n_rows, game.n_features, n_directions=2),
            rng.random((2 * n_rows, imputer.n_uniforms)),
        )
        pilot_imputers = list(map(imputer.with_copula, copulas))
        return cls(imputer, sampler_factory, precision, pilot_imputers, pilot_draws)

    def solve_output(self, batch: Batch) -> Estimate:
        estimate = super().solve_output(batch)
        distribute_residuals(
            estimate.member_values,
            batch.outputs - estimate.base_values,
            # An exact control variate leaves no variance, but may still leave a residual.
            estimate.standard_error**2 + batch.game.tie_tolerance**2,
            batch.game.tie_tolerance,
        )
        methods = {f"copula_{name.removesuffix('_controlled')}" for name in estimate.methods}
        return estimate._replace(methods=methods)

    def explain_batch(self, batch: Batch) -> Estimate:
        """Add the background's variance. The one that `fit` measured is for marginal imputation."""
        estimate = self.estimate_conditional_attributions(batch)
        variances = estimate.standard_error**2
        for output_index, targets in enumerate(np.hsplit(batch.targets, batch.targets.shape[1])):
            variances[:, output_index] += self._estimate_fit_variance(batch.with_targets(targets))
        return estimate._replace(standard_error=np.sqrt(variances))

    def _estimate_fit_variance(self, batch: Batch) -> Floats:
        """Return the (row, feature) variance from having a finite background."""
        sampler, *bootstrap_samplers = (
            PermutationSampler(batch, imputer, is_antithetic=True)
            for imputer in self.pilot_imputers
        )
        draws = self.pilot_draws
        n_draws = len(draws.background_indices)
        draw_slices = list(gen_batches(n_draws, n_draws // _N_BOOTSTRAP_FITS))
        variances = np.empty((len(batch), batch.game.n_features))
        for row_slice in gen_batches(len(batch), sampler.count_rows_per_chunk(n_draws)):
            row_indices = np.arange(len(batch))[row_slice]
            replicates = _compute_mean_replicates(sampler, row_indices, draws)
            differences = [
                _compute_mean_replicates(refitted, row_indices, draws.take_draws(draw_slice))
                - replicates[:, draw_slice]
                for refitted, draw_slice in zip(bootstrap_samplers, draw_slices, strict=True)
            ]
            draw_variance = _estimate_draw_variance(replicates)
            variances[row_slice] = (
                _estimate_refit_variance(np.array(differences))
                + draw_variance / self.pilot_imputers[0].n_effective_rows
            )
        return variances * compute_student_factor(_DEGREES_OF_FREEDOM) ** 2


def _compute_mean_replicates(
    sampler: PermutationSampler, row_indices: Indices, draws: CoalitionDraws
) -> Floats:
    """Return the members' mean replicates, as (row, draw, feature)."""
    replicates = [values[:, :, 0] for _, values in sampler.compute_replicates(row_indices, draws)]
    return np.tensordot(sampler.game.weights, replicates, 1)


def _estimate_draw_variance(replicates: Floats) -> Floats:
    """Return the variance over background rows, without that over their pairs of permutations."""
    left = replicates[:, ::2]
    right = replicates[:, 1::2]
    products = (left - left.mean(axis=1, keepdims=True)) * right
    return products.sum(axis=1).clip(min=0) / (left.shape[1] - 1)


def _estimate_refit_variance(differences: Floats) -> Floats:
    """Return the mean squared change in the values, from (fit, row, draw, feature) changes.

    A product of the changes for two different background rows has no variance from sampling them.
    """
    row_means = (differences[:, :, ::2] + differences[:, :, 1::2]) / 2
    product_sums = row_means.sum(axis=2) ** 2 - np.square(row_means).sum(axis=2)
    mean_products = product_sums.mean(axis=0) / (_ROWS_PER_FIT * (_ROWS_PER_FIT - 1))
    return mean_products.clip(min=0)
