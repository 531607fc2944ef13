"""Identifies training rows by their hashes, and finds the members for which they are out of bag."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._ensemble.sampling_units import flatten_to_table
from sklearn_uxai._ensemble.summary import EnsembleInfo
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.duplicates import Hashes, compute_value_hashes
from sklearn_uxai._typing import Indices, Mask


def _find_hashes(sorted_hashes: Hashes, hashes: Hashes) -> tuple[Indices, Mask]:
    """Return an index into `sorted_hashes` for each of `hashes`, and whether it is a match."""
    indices = np.searchsorted(sorted_hashes, hashes).clip(max=len(sorted_hashes) - 1)
    return indices, sorted_hashes[indices] == hashes


def hash_ensemble_inputs(members: MemberSet, table: Table) -> Hashes:
    """Return the hashes of the rows of `table` as the ensemble receives them."""
    if not members.shared_steps:
        return compute_value_hashes(table)
    encoded = flatten_to_table(apply_steps(members.shared_steps, table.native), len(table))
    return compute_value_hashes(encoded or table)


def _merge_duplicates(hashes: Hashes, is_in_bag: Mask) -> tuple[Hashes, NDArray[np.uint8]]:
    """Return the distinct hashes, sorted, with the packed bits of the members that have each."""
    order = np.argsort(hashes)
    sorted_hashes, starts = np.unique(hashes[order], return_index=True)
    bits = np.packbits(is_in_bag, axis=0)[:, order]
    return sorted_hashes, np.bitwise_or.reduceat(bits, starts, axis=1)


def _look_up_in_bag(
    sorted_hashes: Hashes, in_bag_bits: NDArray[np.uint8], hashes: Hashes, member_count: int
) -> Mask:
    """Return the (member, hash) mask of members that were trained on a row with each hash."""
    indices, is_known = _find_hashes(sorted_hashes, hashes)
    return (np.unpackbits(in_bag_bits[:, indices], axis=0, count=member_count) == 1) & is_known


def compute_in_bag_mask(members: MemberSet, table: Table, is_frozen: bool) -> Mask | None:
    """Return whether each member was trained on each row of `table`, or None without an ensemble.

    A frozen ensemble, or one behind a resampling step, was not trained on `table` as it is. Its
    rows are found by their hashes, so a row is in bag if any duplicate of it is.
    """
    ensemble = members.ensemble
    if ensemble is None:
        return None
    ensemble_hashes = ensemble.summary.row_hashes
    if ensemble_hashes is None or (not is_frozen and len(ensemble_hashes) == len(table)):
        return _mark_sampled_rows(members, ensemble, np.arange(len(table)))
    is_in_bag = _mark_sampled_rows(members, ensemble, np.arange(len(ensemble_hashes)))
    hashes = hash_ensemble_inputs(members, table)
    if np.array_equal(hashes, ensemble_hashes):
        return is_in_bag
    return _look_up_in_bag(*_merge_duplicates(ensemble_hashes, is_in_bag), hashes, len(is_in_bag))


def _mark_sampled_rows(members: MemberSet, ensemble: EnsembleInfo, rows: Indices) -> Mask:
    samples = ensemble.sample_indices
    # A deployed or reference model has no weight in the variance, so it counts as out of bag.
    if members.design.is_deployed:
        samples = [rows[:0], *samples]
    elif members.design.has_reference:
        samples = [*samples, rows[:0]]
    return np.array([np.isin(rows, sample, kind="table") for sample in samples])


class TrainingMembership(NamedTuple):
    """A hash of each distinct training row, with a bit for each member that was trained on it."""

    sorted_hashes: Hashes
    in_bag_bits: NDArray[np.uint8]
    ignored_columns: Indices

    @classmethod
    def from_members(
        cls, members: MemberSet, table: Table, is_in_bag: Mask, ignored_columns: Indices
    ) -> Self:
        """Index the training rows. A row is in bag if any duplicate of it is."""
        ensemble = members.ensemble
        hashes = ensemble.summary.row_hashes if ensemble else None
        if ensemble is None or hashes is None or members.shared_steps or len(ignored_columns):
            hashes = compute_value_hashes(table, ignored_columns)
        else:  # `row_hashes` covers a frozen ensemble's rows, even those that `table` lacks
            is_in_bag = _mark_sampled_rows(members, ensemble, np.arange(len(hashes)))
        return cls(*_merge_duplicates(hashes, is_in_bag), ignored_columns)

    def mark_training_rows(self, rows: Table) -> Mask:
        """Return whether each of `rows` is a training row."""
        return _find_hashes(self.sorted_hashes, compute_value_hashes(rows, self.ignored_columns))[1]

    def find_out_of_bag(self, rows: Table, member_count: int) -> Mask:
        """Return whether each member was trained without each of `rows`."""
        hashes = compute_value_hashes(rows, self.ignored_columns)
        return ~_look_up_in_bag(self.sorted_hashes, self.in_bag_bits, hashes, member_count)
