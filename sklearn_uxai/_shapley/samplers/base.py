"""The sampling loop and its running moments.

A sampler defines what is drawn, and how each draw becomes a *replicate*: an unbiased estimate of
every feature's value. All rows and members share the draws. Draws belong to *strata*. Replicates in
a stratum have the same mean, so only the differences within strata add to the sampling variance.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_scalar, gen_batches

from sklearn_uxai._compiled.kernel import as_contiguous, kernel, subroutine
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._shapley.backends.base import Replicates
from sklearn_uxai._typing import Floats, Indices, Mask

# Bounds the memory of one member's replicates, at 4 MB of floats.
_REPLICATE_ENTRIES_PER_CHUNK = 2**19
# No sample reaches this size, and unlike infinity it is an integer, as the kernel requires.
_UNLIMITED_DRAWS = 2**62
# A loop over all entries vectorizes, so it is faster unless they outnumber the active ones by this.
_MIN_SPARSE_RATIO = 4

DrawsT = TypeVar("DrawsT")


@dataclass(frozen=True)
class Precision:
    """A row's sample grows until its standard error, relative to its values, is `tolerance`."""

    tolerance: float
    max_draws: int

    @classmethod
    def from_params(
        cls, tolerance: float, limit: int, limit_name: str, cost_per_draw: int = 1
    ) -> Self:
        """Validate an explainer's parameters. Each draw counts `cost_per_draw` against `limit`."""
        check_scalar(tolerance, "tolerance", Real, min_val=0)
        check_scalar(limit, limit_name, Integral, min_val=1)
        return cls(tolerance, limit // cost_per_draw)


class RunningMoments(NamedTuple):
    """The moments of the members' mean replicate. An *entry* is an (output, feature) pair."""

    is_active: Mask  # (row, entry): whether it is still sampled
    stratum_means: Floats  # (row, stratum, entry)
    square_sums: Floats  # (row, entry): the sums of the squared residuals within strata
    fourth_power_sums: Floats  # (row, entry)
    product_sums: Floats  # (row, entry, entry): the sums of products of residuals, or empty
    max_abs_replicates: Floats  # (row,): the maximum absolute replicate, if covariances are kept
    residual_buffer: Floats  # for the residuals of one draw
    entry_buffer: NDArray[np.uintp]  # for the entries whose products are updated


class Sampler(ABC, Generic[DrawsT]):
    """The sample of one batch. `DrawsT` is the type in which a subclass holds a chunk of draws.

    Attributes
    ----------
    n_initial_draws : int
        The sample size at the first interim analysis.
    draws_per_chunk : int
        The maximum number of draws in a chunk.
    n_strata, draws_per_stratum : int
        Draws go to the strata in turn. A stratum that is full is replaced by a new one.
    has_covariances : bool
        Whether `moments` has the products of residuals.
    n_draws : ndarray of shape (n_rows,)
        The sample size of each row.
    entry_draw_counts : ndarray of shape (n_rows, n_entries)
        The sample size of each entry, which stops growing when the entry becomes inactive.
    """

    n_initial_draws: int
    draws_per_chunk: int
    n_strata = 1
    draws_per_stratum = _UNLIMITED_DRAWS
    has_covariances = False

    def __init__(self, batch: Batch, n_outputs: int, stream: int = 0) -> None:
        self.batch = batch
        self.game = batch.game
        self.n_outputs = n_outputs
        self._stream = stream
        n_rows = len(batch)
        n_entries = n_outputs * self.game.n_features
        n_product_entries = n_entries if self.has_covariances else 0
        self.n_draws = np.zeros(n_rows, np.intp)
        self.entry_draw_counts = np.zeros((n_rows, n_entries), np.intp)
        self._replicate_sums = np.zeros((self.game.n_members, n_rows, n_entries))
        self.moments = RunningMoments(
            is_active=np.ones((n_rows, n_entries), bool),
            stratum_means=np.zeros((n_rows, self.n_strata, n_entries)),
            square_sums=np.zeros((n_rows, n_entries)),
            fourth_power_sums=np.zeros((n_rows, n_entries)),
            product_sums=np.zeros((n_rows, n_product_entries, n_entries)),
            max_abs_replicates=np.zeros(n_rows),
            residual_buffer=np.empty(n_entries),
            entry_buffer=np.empty(n_entries, np.uintp),
        )

    @abstractmethod
    def generate_draws(self, rng: np.random.Generator, draw_range: range) -> DrawsT:
        """Return the draws whose indices are in `draw_range`."""

    def compute_replicates(self, row_indices: Indices, draws: DrawsT) -> Replicates:
        """Yield each sampled member's replicates, which the caller may overwrite.

        A subclass overrides either this method or `accumulate_draws`.
        """
        raise NotImplementedError

    def run_interim_analyses(
        self,
        row_indices: Indices,
        analysis_sample_sizes: Iterable[int],
        select_unresolved_rows: Callable[[Indices], Indices],
    ) -> None:
        """Extend the samples to each size in turn, and continue with the unresolved rows."""
        for n_draws in analysis_sample_sizes:
            if len(row_indices):
                self.extend_samples(row_indices, n_draws)
                row_indices = select_unresolved_rows(row_indices)

    def extend_samples(self, row_indices: Indices, n_draws: int) -> None:
        """Extend the samples of rows, which must have the same size, to `n_draws`."""
        for start in range(self.n_draws[row_indices[0]], n_draws, self.draws_per_chunk):
            draw_range = range(start, min(start + self.draws_per_chunk, n_draws))
            rng = np.random.default_rng([self.game.seed, self._stream, start])
            draws = self.generate_draws(rng, draw_range)
            rows_per_chunk = self.count_rows_per_chunk(len(draw_range))
            for chunk in gen_batches(len(row_indices), rows_per_chunk):
                self.accumulate_draws(row_indices[chunk], draw_range, draws)
        self.n_draws[row_indices] = n_draws
        is_active = self.moments.is_active[row_indices]
        self.entry_draw_counts[row_indices] = np.where(
            is_active, n_draws, self.entry_draw_counts[row_indices]
        )

    def count_rows_per_chunk(self, n_draws: int) -> int:
        """Return the number of rows whose replicates may be in memory together."""
        entries_per_row = n_draws * self.n_outputs * self.game.n_features
        return max(1, _REPLICATE_ENTRIES_PER_CHUNK // entries_per_row)

    def accumulate_draws(self, row_indices: Indices, draw_range: range, draws: DrawsT) -> None:
        """Add the replicates of `draws` to the sums and the moments."""
        n_draws = len(draw_range)
        is_active = self.moments.is_active[row_indices]
        mean_replicates = None
        for member_index, member_replicates in self.compute_replicates(row_indices, draws):
            by_entry = as_contiguous(member_replicates).reshape(len(row_indices), n_draws, -1)
            sums = np.ones(n_draws) @ by_entry
            self._replicate_sums[member_index, row_indices] += sums * is_active
            if self.game.n_members > 1:
                by_entry *= self.game.weights[member_index]
            if mean_replicates is None:
                mean_replicates = by_entry
            else:
                mean_replicates += by_entry
        _update_moments(
            mean_replicates,
            row_indices,
            draw_range.start,
            self.n_strata,
            self.draws_per_stratum,
            self.moments,
        )

    def compute_estimates(self, row_indices: Indices) -> tuple[Floats, Floats]:
        """Return the members' values, and the variance of their mean by (row, output, feature)."""
        counts = self.entry_draw_counts[row_indices]
        values = self._replicate_sums[:, row_indices] / counts
        variances = self.moments.square_sums[row_indices]
        variances /= self.compute_covariance_divisor(counts)
        shape = (-1, self.n_outputs, self.game.n_features)
        return values.reshape(len(values), *shape), variances.reshape(shape)

    def compute_covariance_divisor(self, n_draws: Indices) -> Indices:
        """Return the divisor that turns sums of products of residuals into covariances of means."""
        n_strata = np.maximum(self.n_strata, n_draws // self.draws_per_stratum)
        return n_draws * (n_draws - n_strata)

    def sample_to_precision(
        self, precision: Precision, row_indices: Indices, values: Floats, standard_error: Floats
    ) -> None:
        """Add the estimates of the rows to `values`, and write their `standard_error`.

        Members that are already in `values` count toward the norm to which the tolerance applies.
        """
        exact_values = values.copy()

        def select_imprecise_rows(indices: Indices) -> Indices:
            estimates, variances = self.compute_estimates(indices)
            values[:, indices] = exact_values[:, indices] + estimates
            standard_error[indices] = np.sqrt(variances.clip(min=0))
            mean_values = np.tensordot(self.game.weights, values[:, indices], 1)
            max_variances = precision.tolerance**2 * np.square(mean_values).sum(axis=2)
            return indices[(variances.sum(axis=2) > max_variances).any(axis=1)]

        n_draws = self.n_initial_draws
        sample_sizes = [n_draws]
        while (n_draws := n_draws + self.count_next_draws(n_draws)) <= precision.max_draws:
            sample_sizes.append(n_draws)
        self.run_interim_analyses(row_indices, sample_sizes, select_imprecise_rows)

    def count_next_draws(self, n_draws: int) -> int:
        """Return the number of draws to add to a sample of `n_draws` that is too imprecise."""
        return n_draws


@kernel
def _update_moments(
    replicates: Floats,
    row_indices: Indices,
    first_draw_index: int,
    n_strata: int,
    draws_per_stratum: int,
    moments: RunningMoments,
) -> None:
    """Update `moments` with (row, draw, entry) replicates, by Welford's algorithm.

    A draw's *residual* is its deviation from the mean of the n earlier draws in its stratum,
    times sqrt(n / (n + 1)). Residuals are uncorrelated, and have the variance of one draw.
    """
    residuals = moments.residual_buffer
    for i, row_index in enumerate(row_indices):
        square_sums = moments.square_sums[row_index]
        fourth_power_sums = moments.fourth_power_sums[row_index]
        is_active = moments.is_active[row_index]
        n_active = 0
        for entry in range(moments.product_sums.shape[1]):
            moments.entry_buffer[n_active] = entry
            n_active += is_active[entry]
        active_entries = moments.entry_buffer[:n_active]
        max_abs_replicate = moments.max_abs_replicates[row_index]
        n = first_draw_index // n_strata % draws_per_stratum
        stratum = first_draw_index % n_strata
        for draw_index in range(replicates.shape[1]):
            replicate = replicates[i, draw_index]
            means = moments.stratum_means[row_index, stratum]
            weight = 1 / (n + 1)
            scale = np.sqrt(n * weight)
            for entry in range(len(replicate)):
                deviation = replicate[entry] - means[entry]
                means[entry] = means[entry] + deviation * weight if n else replicate[entry]
                residual = scale * deviation * is_active[entry]
                residuals[entry] = residual
                square_sums[entry] += residual * residual
                fourth_power_sums[entry] += (residual * residual) ** 2
            for entry in active_entries:
                max_abs_replicate = max(max_abs_replicate, abs(replicate[entry]))
                product_sums = moments.product_sums[row_index, entry]
                _add_products(residuals[entry], residuals, active_entries, product_sums)
            stratum += 1
            if stratum == n_strata:
                n = (n + 1) % draws_per_stratum
                stratum = 0
        moments.max_abs_replicates[row_index] = max_abs_replicate


@subroutine
def _add_products(
    factor: float, residuals: Floats, active_entries: NDArray[np.uintp], out: Floats
) -> None:
    """Add `factor * residuals` to `out`. The residuals are zero outside `active_entries`."""
    if _MIN_SPARSE_RATIO * len(active_entries) > len(out):
        for entry in range(len(out)):
            out[entry] += factor * residuals[entry]
    else:
        for entry in active_entries:
            out[entry] += factor * residuals[entry]
