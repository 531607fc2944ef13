"""Fits one member on its subsample, or the reference model on all rows."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.metrics import r2_score
from sklearn.utils import _safe_indexing

from sklearn_uxai._ensemble import row_subsets
from sklearn_uxai._ensemble.fit_params import get_sample_weights, select_fit_params
from sklearn_uxai._ensemble.subsampling import MemberSeed, Subsampler
from sklearn_uxai._models.outputs import predict_sorted_outputs, predict_sorted_votes
from sklearn_uxai._models.retrain_function import RetrainFunction
from sklearn_uxai._models.survival import compute_somers_d, find_survival_scale
from sklearn_uxai._models.training import (
    clone_model,
    fit_model,
    limit_to_one_thread,
    list_estimators,
    seed_model,
)
from sklearn_uxai._typing import Floats, Indices

# Bounds the rows of a rare class that a subsample is extended to when a fit fails. It is enough
# for a stratified split into ten folds. tests/estimators/test_members.py checks such models.
_MAX_REQUIRED_CLASS_ROWS = 16
# Bounds the time of the bisection for the rows on which a member's prediction raises.
_MAX_REJECTED_ROWS = 256
# Bounds the memory of predicting the out-of-bag rows to see whether a member accepts them.
_ROWS_PER_CHUNK = 2**14
# R² is undefined for one row.
_MIN_OUT_OF_BAG_ROWS = 2


# Starts the note on an exception from a member's fit, by which callers recognize one.
MEMBER_FAILURE_NOTE = "Raised by a member of the ensemble"


class FittedMember(NamedTuple):
    """A member, its training rows, its outputs for the validation rows, and its score."""

    estimator: Any
    sample_indices: Indices
    validation_outputs: Floats
    out_of_bag_score: float


@dataclass(frozen=True)
class MemberFitter:
    """The inputs that all members' fits share. Call it with a `MemberSeed` to fit one member."""

    estimator: Any
    X: Any
    y: NDArray[Any]
    fit_params: dict[str, Any]
    subsampler: Subsampler
    validation_rows: Any
    is_scored_out_of_bag: bool
    is_parallel: bool
    category_params: dict[str, Any] | None = None
    repeat_count: int = 1

    def fit_reference(self, seed: int) -> Any:
        """Fit on all rows. Seeds that the user has set are kept, so this is the user's model."""
        return self._fit_clone({}, np.arange(len(self.y)), seed, overwrites_seeds=False)

    def with_all_categories(self, reference_model: Any) -> Self:
        """Return a fitter whose members' encoders know the categories of all rows.

        A member whose subsample lacks a rare category then learns nothing about it. Adding a row of
        that category to every subsample would instead understate the variance. Without a
        `reference_model`, one is fitted.
        """
        if not any(map(row_subsets.rejects_new_categories, list_estimators(self.estimator))):
            return self
        if reference_model is None:
            reference_model = self.fit_reference(seed=0)
        category_params = row_subsets.get_category_params(self.estimator, reference_model)
        return replace(self, category_params=category_params)

    def __call__(self, member_seed: MemberSeed) -> FittedMember:
        frequencies = self.subsampler.split_frequencies(member_seed)
        if frequencies is None:
            return self._fit_member(member_seed)
        # A row that is added to extend the subsample counts once.
        weight_names = [name for name in self.fit_params if name.endswith("sample_weight")]
        fit_params = self.fit_params | dict.fromkeys(weight_names, np.maximum(frequencies, 1.0))
        return replace(self, fit_params=fit_params)._fit_member(member_seed)

    def _fit_member(self, member_seed: MemberSeed) -> FittedMember:
        if self.category_params:
            with suppress(Exception):  # an encoder's input may differ from member to member
                return self._fit_with_retries(self.category_params, member_seed)
        return self._fit_with_retries({}, member_seed)

    def _fit_with_retries(self, params: dict[str, Any], member_seed: MemberSeed) -> FittedMember:
        """Fit on a subsample, and extend it by a few rows each time that the model raises."""
        rng = np.random.default_rng(member_seed.seed)
        rows = self.subsampler.draw_rows(member_seed, rng)
        model_seed = int(rng.integers(2**32))
        while True:
            member = None
            try:
                member = self._fit_clone(params, rows.repeat(self.repeat_count), model_seed)
                outputs = predict_sorted_outputs(member, self.validation_rows).astype(np.float64)
                out_of_bag_rows = self.subsampler.get_out_of_bag_rows(rows)
                if row_subsets.may_reject_rows(member):
                    self._check_prediction(member, out_of_bag_rows)
                break
            except Exception as error:
                extended_rows = self._extend_subsample(member, rows, rng)
                is_extended = len(extended_rows) != len(rows)
                if not is_extended or not self.subsampler.is_within_size_limit(extended_rows):
                    error.add_note(
                        f"{MEMBER_FAILURE_NOTE}, fitted on {len(rows):,} of the "
                        f"{len(self.y):,} rows. If estimator needs more rows, raise max_samples."
                    )
                    raise
                rows = extended_rows
        score = self._score_member(member, out_of_bag_rows) if self.is_scored_out_of_bag else np.nan
        return FittedMember(member, rows, outputs, score)

    def _fit_clone(
        self, params: dict[str, Any], rows: Indices, seed: int, overwrites_seeds: bool = True
    ) -> Any:
        member = clone_model(self.estimator)
        if params:
            member.set_params(**params)
        seed_model(member, np.random.default_rng(seed), overwrite=overwrites_seeds)
        row_subsets.restrict_splits(member, rows, len(self.y))
        member_params = select_fit_params(self.fit_params, rows, len(self.y))
        with limit_to_one_thread(member) if self.is_parallel else nullcontext():
            fit_model(member, _safe_indexing(self.X, rows), self.y[rows], member_params, seed)
        return member.model_ if isinstance(member, RetrainFunction) else member

    def _check_prediction(self, member: Any, rows: Indices) -> None:
        """Predict `rows`, so that `member` raises if it rejects any of them."""
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk = _safe_indexing(self.X, rows[start : start + _ROWS_PER_CHUNK])
            predict_sorted_outputs(member, chunk)

    def _extend_subsample(self, member: Any, rows: Indices, rng: np.random.Generator) -> Indices:
        """Return `rows` with those that `member` rejects, or with rare classes if it is None.

        `member` is None if its fit failed, as a stratified split does for a rare class.
        """
        if member is not None:
            return self.subsampler.add_rows(rows, self._find_rejected_rows(member, rows))
        for min_class_rows in range(2, _MAX_REQUIRED_CLASS_ROWS + 1):
            extended_rows = self.subsampler.add_class_rows(rows, min_class_rows, rng)
            if len(extended_rows) != len(rows):
                return extended_rows
        return rows

    def _find_rejected_rows(self, member: Any, training_rows: Indices) -> Indices:
        """Find by bisection the out-of-bag rows on which `member`'s prediction raises."""
        pending_subsets = [self.subsampler.get_out_of_bag_rows(training_rows)]
        rejected_rows: list[int] = []
        while pending_subsets and len(rejected_rows) <= _MAX_REJECTED_ROWS:
            subset = pending_subsets.pop()
            try:
                self._check_prediction(member, subset)
            except Exception:
                if len(subset) > 1:
                    pending_subsets.extend(np.array_split(subset, 2))
                else:
                    rejected_rows.extend(subset)
        return np.array(rejected_rows, np.intp)

    def _score_member(self, member: Any, out_of_bag_rows: Indices) -> float:
        """Return the member's weighted accuracy, R² or Somers' D on `out_of_bag_rows`."""
        row_count = len(out_of_bag_rows)
        if row_count < _MIN_OUT_OF_BAG_ROWS:
            raise ValueError(
                f"weighting='oob' needs at least {_MIN_OUT_OF_BAG_ROWS} out-of-bag rows, but a "
                f"member has {row_count}. Lower max_samples."
            )
        weights = get_sample_weights(self.fit_params, len(self.y))
        if weights is not None:
            weights = weights[out_of_bag_rows]
        X = _safe_indexing(self.X, out_of_bag_rows)
        y = self.y[out_of_bag_rows]
        if scale := find_survival_scale(member):
            return compute_somers_d(scale, y, member.predict(X), weights)
        if not is_classifier(member):
            return float(r2_score(y, member.predict(X), sample_weight=weights))
        class_codes = np.searchsorted(np.unique(self.y), y)
        is_correct = predict_sorted_votes(member, X)[np.arange(row_count), class_codes]
        return float(np.average(is_correct, weights=weights))
