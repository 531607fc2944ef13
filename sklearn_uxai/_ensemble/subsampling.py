"""Draws the rows that each member is trained on."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from sklearn_uxai._ensemble.sampling_units import SamplingUnits
from sklearn_uxai._runtime.randomness import SEED_LIMIT
from sklearn_uxai._typing import Indices

# Keeps a product such as 0.29 * 100, which rounds to just below 29, from being truncated to 28.
_ROUNDING_TOLERANCE = 1e-6
# An extended subsample may always exceed its size by this many units, which rare classes can need.
# tests/estimators/test_members.py checks that subsamples stay near their size.
_MIN_EXTRA_UNIT_ALLOWANCE = 16
# A large one may grow by one unit for this many; more would no longer respect `max_samples`.
_UNITS_PER_EXTRA_UNIT = 20


class MemberSeed(NamedTuple):
    """A member's seed, its pair's seed, and which end of the pair's permutation it takes."""

    seed: int
    pair_seed: int
    is_second: bool


class Subsampler:
    """Draws sampling units uniformly, and in disjoint pairs of subsamples where they are small.

    Stratifying would remove the variation in class proportions, and with it part of the
    variance. A subsample is extended only by rows without which its member fails.
    """

    fraction: float
    is_paired: bool
    _sample_size: int

    def __init__(
        self, units: SamplingUnits, max_samples: float, bootstrap: bool, class_codes: Indices | None
    ) -> None:
        self.units = units
        self._is_bootstrap = bootstrap
        self._class_codes = class_codes
        self._unit_indices = units.unit_indices
        self._frequencies = units.frequencies
        self._n_rows = len(units.unit_indices)
        self._n_units = int(units.unit_indices.max()) + 1
        # An integer `max_samples` counts rows even where they are drawn in blocks.
        count_type = "groups" if units.unit_type == "groups" else "rows"
        max_count = self._n_units if count_type == "groups" else self._n_rows
        requested_fraction = max_samples
        if isinstance(max_samples, Integral) and not isinstance(max_samples, bool):
            requested_fraction = int(max_samples) / max_count
        if not isinstance(requested_fraction, Real) or not 0 < requested_fraction <= 1:
            raise ValueError(
                f"max_samples must be a fraction in (0, 1], or a count of 1 to {max_count} "
                f"{count_type}, but is {max_samples!r}."
            )
        if self._n_units == 1 and self._n_rows > 1 and requested_fraction < 1:
            raise ValueError(
                f"All rows are in one of the {units.unit_type}, so max_samples={max_samples!r} "
                f"cannot draw different subsamples. Use smaller {units.unit_type}."
            )
        self._sample_size = max(1, int(requested_fraction * self._n_units + _ROUNDING_TOLERANCE))
        self.fraction = self._sample_size / self._n_units
        self.is_paired = self.fraction <= 0.5 and not bootstrap

    def to_equivalent_subsampler(self) -> "Subsampler":
        """Return the subsampler that has this bootstrap's variance, but never repeats a row.

        A repeated row could be on both sides of a model's validation split.
        """
        fraction = self.fraction / (1 + self.fraction)
        return Subsampler(self.units, fraction, False, self._class_codes)

    @property
    def row_fraction(self) -> float:
        """The expected fraction of the rows in a subsample, counting repeats."""
        if self._frequencies is None:
            return self.fraction
        return float(np.mean(1 - (1 - self.fraction) ** self._frequencies))

    @property
    def is_full_sample(self) -> bool:
        """Whether every member is fitted on all rows."""
        return self._sample_size == self._n_units and not self._is_bootstrap

    def compute_data_factor(self, subsamples: Sequence[Indices]) -> float:
        """Return a bound on the ensemble's variance over training sets, over the member variance.

        It uses the actual sizes of `subsamples`, since extended ones overlap more than requested.
        """
        if self._is_bootstrap:
            return self.fraction
        if self._frequencies is not None and self.fraction < 1:
            return self.fraction / (1 - self.fraction)
        fraction = np.mean([self._count_units(rows) for rows in subsamples]) / self._n_units
        return float(fraction / (1 - fraction)) if fraction < 1 else np.nan

    def _count_units(self, rows: Indices) -> int:
        return int(np.count_nonzero(np.bincount(self._unit_indices[rows])))

    def get_out_of_bag_rows(self, rows: Indices) -> Indices:
        """Return the indices of the rows that are not in the subsample `rows`."""
        return np.flatnonzero(np.bincount(rows, minlength=self._n_rows) == 0)

    @staticmethod
    def draw_member_seeds(n_members: int, rng: np.random.Generator) -> list[MemberSeed]:
        """Return the seeds from which any worker can draw each member's rows."""
        seeds = rng.integers(SEED_LIMIT, size=n_members).tolist()
        return [
            MemberSeed(seed, pair_seed=seeds[i - i % 2], is_second=i % 2 == 1)
            for i, seed in enumerate(seeds)
        ]

    def split_frequencies(self, member_seed: MemberSeed) -> Indices | None:
        """Return a member's frequency weights, drawn as if the rows were repeated, or None."""
        frequencies = self._frequencies
        if frequencies is None:
            return None
        seed = member_seed.pair_seed if self.is_paired else member_seed.seed
        rng = np.random.default_rng([seed, 1])
        draw_count = int(self.fraction * frequencies.sum())
        if self._is_bootstrap:
            return rng.multinomial(draw_count, frequencies / frequencies.sum())
        drawn_frequencies = rng.multivariate_hypergeometric(frequencies, draw_count)
        if self.is_paired and member_seed.is_second:
            return rng.multivariate_hypergeometric(frequencies - drawn_frequencies, draw_count)
        return drawn_frequencies

    def draw_rows(self, member_seed: MemberSeed, rng: np.random.Generator) -> Indices:
        """Return the sorted indices of one member's rows, which include every class."""
        frequencies = self.split_frequencies(member_seed)
        if frequencies is not None:
            rows = np.flatnonzero(frequencies)
        else:
            unit_counts = np.bincount(self._draw_units(member_seed, rng), minlength=self._n_units)
            row_counts = unit_counts.take(self._unit_indices)
            rows = np.flatnonzero(row_counts > 0)
            if self._is_bootstrap:
                rows = rows.repeat(row_counts[rows])
        return self.add_class_rows(rows, min_class_rows=1, rng=rng)

    def _draw_units(self, member_seed: MemberSeed, rng: np.random.Generator) -> Indices:
        if not self.is_paired:
            return rng.choice(self._n_units, self._sample_size, replace=self._is_bootstrap)
        permutation = np.random.default_rng([member_seed.pair_seed, 1]).permutation(self._n_units)
        if member_seed.is_second:
            return permutation[-self._sample_size :]
        return permutation[: self._sample_size]

    def add_class_rows(
        self, rows: Indices, min_class_rows: int, rng: np.random.Generator
    ) -> Indices:
        """Return `rows`, extended until each class has `min_class_rows` rows or all of its rows."""
        class_codes = self._class_codes
        if class_codes is None:
            return rows
        required_counts = np.minimum(np.bincount(class_codes), min_class_rows)
        while True:
            distinct_rows = np.flatnonzero(np.bincount(rows))
            class_counts = np.bincount(class_codes[distinct_rows], minlength=len(required_counts))
            deficient_classes = np.flatnonzero(class_counts < required_counts)
            if not len(deficient_classes):
                return rows
            candidates = np.setdiff1d(np.flatnonzero(class_codes == deficient_classes[0]), rows)
            rows = self.add_rows(rows, rng.choice(candidates, 1))

    def add_rows(self, rows: Indices, extra_rows: Indices) -> Indices:
        """Return `rows` with the whole sampling units of `extra_rows`, which are out of bag."""
        is_added = np.isin(self._unit_indices, self._unit_indices[extra_rows])
        return np.sort(np.append(rows, np.flatnonzero(is_added)))

    def is_within_size_limit(self, rows: Indices) -> bool:
        """Return whether the extended subsample `rows` is still near the requested size."""
        if self._frequencies is not None:
            return True
        allowance = max(_MIN_EXTRA_UNIT_ALLOWANCE, self._sample_size // _UNITS_PER_EXTRA_UNIT)
        return self._count_units(rows) <= self._sample_size + allowance
