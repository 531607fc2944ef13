"""S-LIME (Zhou, Hooker and Wang): resample until the first k features to enter a lasso are stable.

As Goldwasser and Hooker propose, each entry is tested at alpha / (2k). It is tested
against every feature that has yet to enter, and a tie never passes.
"""

import numpy as np
from scipy.special import ndtri
from sklearn.linear_model import lars_path_gram

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._statistics.ranks import RankingCriterion
from sklearn_uxai._tasks.ranking.procedure import RankingOutcome
from sklearn_uxai._tasks.ranking.sampling import check_budget
from sklearn_uxai._typing import Floats, Indices
from sklearn_uxai.explainers._lime_sampling import CenteredSamples, PerturbationSampler

# Enough samples for a normal approximation. benchmarks/ranking.py checks the error rate.
_INITIAL_SAMPLE_SIZE = 1000
# With many features, the regression needs several samples for each coefficient.
_MIN_SAMPLES_PER_FEATURE = 4
# Bounds the memory of a sample's rows and of its outputs, at 64 MiB each.
_MAX_SAMPLE_ENTRIES = 2**23
# Keeps the scale of constant outputs above zero.
_MIN_OUTPUT_SCALE = 1e-300
# The lasso path ends at this fraction of its largest penalty, which bounds its time.
_MIN_RELATIVE_PENALTY = 1e-4


class SLime:
    """Tests the order in which features enter a lasso fit to LIME's samples.

    Sample sizes are the initial one times powers of two, so that rows can share each sample.
    """

    # A batch's rows share each sample, so a large batch amortizes drawing it.
    batch_size = 256

    def __init__(self, game: Game, criterion: RankingCriterion, max_evaluations: int) -> None:
        if criterion.guarantee != "order" or not criterion.absolute:
            options = f"direction={criterion.direction!r}"
            if criterion.direction is None:
                options = f"absolute={criterion.absolute}"
            raise ValueError(
                "method='slime' ranks by order of entry: it needs guarantee='order', absolute=True "
                f"and direction=None, got guarantee={criterion.guarantee!r} and {options}."
            )
        self.criterion = criterion
        sample_sizes = [max(_INITIAL_SAMPLE_SIZE, _MIN_SAMPLES_PER_FEATURE * game.n_features)]
        check_budget(max_evaluations, sample_sizes[0])
        entries_per_sample = max(game.background.rows.shape[1], game.n_members)
        while (
            sum(sample_sizes) + 2 * sample_sizes[-1] <= max_evaluations
            and 2 * sample_sizes[-1] * entries_per_sample <= _MAX_SAMPLE_ENTRIES
        ):
            sample_sizes.append(2 * sample_sizes[-1])
        self._sample_sizes = sample_sizes
        self._initial_sampler = PerturbationSampler(game, sample_sizes[0], None)

    def rank_batch(self, batch: Batch) -> RankingOutcome:
        game = batch.game
        k = self.criterion.k
        outcome = RankingOutcome.create_unverified(game, len(batch), k)
        outcome.methods.add("slime")
        threshold = -ndtri(self.criterion.alpha / (2 * k))
        rows = np.arange(len(batch))
        for round_index, sample_size in enumerate(self._sample_sizes):
            sampler = self._initial_sampler
            if round_index > 0:
                sampler = PerturbationSampler(game, sample_size, None, round_index)
            for row, samples in zip(rows, sampler.generate_samples(batch, rows), strict=True):
                centered = CenteredSamples.from_samples(samples)
                outputs = game.weights @ centered.outputs
                outcome.order[row], outcome.n_verified[row], outcome.blocking[row] = (
                    _test_entry_order(
                        centered.features.T, outputs, k, threshold, game.tie_tolerance
                    )
                )
                if outcome.n_verified[row] == k or sample_size == self._sample_sizes[-1]:
                    ridge_fit = centered.fit_ridge(game.weights, alpha=1.0)
                    outcome.member_values[:, row], outcome.standard_error[row] = ridge_fit
            outcome.n_evaluations[rows] += sample_size
            rows = rows[outcome.n_verified[rows] < k]
            if not len(rows):
                break
        outcome.out_of_budget[rows] = True
        return outcome


def _test_entry_order(
    features: Floats, outputs: Floats, k: int, threshold: float, tie_tolerance: float
) -> tuple[Indices, int, tuple[int, int]]:
    """Return the first `k` features to enter the lasso, how many pass, and the pair that fails."""
    n_samples, n_features = features.shape
    scale = max(float(outputs.std()), _MIN_OUTPUT_SCALE)  # the path's tolerances are absolute
    gram = features.T @ features
    products = features.T @ outputs
    _, _, path = lars_path_gram(
        products / scale,
        gram,
        n_samples=1,
        method="lasso",
        alpha_min=_MIN_RELATIVE_PENALTY * np.abs(products / scale).max(),
        max_iter=4 * k + 10,  # more than k steps, since features can also leave the path
    )
    has_entered = path != 0
    knots = np.where(has_entered.any(axis=1), has_entered.argmax(axis=1), path.shape[1]) - 1
    order = np.lexsort((-np.abs(products), knots))
    for rank in range(min(k, n_features - 1)):
        feature = order[rank]
        competitors = order[rank + 1 :]
        residuals = outputs - features @ path[:, knots[feature]] * scale
        covariances = residuals @ features / n_samples
        terms = features * residuals[:, None]
        cross_sums = np.sign(covariances[feature] * covariances) * (terms[:, feature] @ terms)
        square_sums = np.einsum("ij,ij->j", terms, terms)
        differences = abs(covariances[feature]) - np.abs(covariances)
        mean_squares = (square_sums[feature] + square_sums - 2 * cross_sums) / n_samples
        variances = np.maximum(mean_squares - differences**2, 0)
        margins = threshold * np.sqrt(2 * variances / n_samples)
        is_significant = (differences - tie_tolerance > margins)[competitors]
        if not is_significant.all():
            return order[:k], rank, (feature, competitors[is_significant.argmin()])
    return order[:k], k, (-1, -1)
