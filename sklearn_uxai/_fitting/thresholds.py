"""Measures the outlier thresholds for the members' variance and confidence."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from sklearn_uxai._engine.membership import TrainingMembership, compute_in_bag_mask
from sklearn_uxai._engine.state import FittedModels, FittedState
from sklearn_uxai._engine.thresholds import UncertaintyThresholds
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._fitting.model_resolution import has_frozen_members
from sklearn_uxai._fitting.options import FitGenerators
from sklearn_uxai._game.output import OutputSpec
from sklearn_uxai._statistics.thresholds import N_THRESHOLD_ROWS, OutlierThresholds
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.edits import sample_masked_rows
from sklearn_uxai._typing import Floats, Mask

# Listed models count as having memorized the training rows if their threshold on masked rows is
# this many times that on training rows. tests/estimators/test_flags.py checks such a list.
_MEMORIZATION_RATIO = 1.5


def fit_uncertainty_thresholds(
    state: FittedState, models: FittedModels, table: Table
) -> UncertaintyThresholds:
    """Measure the thresholds on training rows, each with the members that are out of bag."""
    member_set = models.collect_members(state)
    is_in_bag = compute_in_bag_mask(member_set, table, has_frozen_members(models))
    rng = FitGenerators.from_seed(state.seed).thresholds
    thresholds = _measure_thresholds(member_set, state.output, table, is_in_bag, rng)
    if is_in_bag is None:
        return thresholds
    ignored_columns = state.schema.ignored_columns.indices
    membership = TrainingMembership.from_members(member_set, table, is_in_bag, ignored_columns)
    return replace(thresholds, membership=membership)


def _create_cached_predictor(member_set: MemberSet, rows: Any) -> Callable[..., Floats]:
    """Return a function of `is_raw` that computes the members' outputs for `rows` once."""
    return cache(lambda is_raw: member_set.predict_outputs(rows, is_raw))


def _measure_thresholds(
    member_set: MemberSet,
    output: OutputSpec,
    table: Table,
    is_in_bag: Mask | None,
    rng: np.random.Generator,
) -> UncertaintyThresholds:
    ensemble = member_set.ensemble
    has_several_members = len(member_set.members) > 1
    if not has_several_members and member_set.classes is None:
        return UncertaintyThresholds()
    # An ensemble's own thresholds are for its first prediction.
    has_own_outputs = member_set.has_several_outputs or bool(output.survival_outputs)
    needs_output_thresholds = output.is_raw or len(member_set.labels) > 2 or has_own_outputs
    thresholds = None
    if ensemble is not None and not has_own_outputs:
        thresholds = OutlierThresholds(
            ensemble.variance_threshold, ensemble.summary.confidence_threshold
        )
        if not needs_output_thresholds:
            return UncertaintyThresholds(*thresholds)

    weights = member_set.member_weights.for_variance
    indices = rng.permutation(len(table))[:N_THRESHOLD_ROWS]
    is_out_of_bag = None if is_in_bag is None else ~is_in_bag[:, indices]
    predict = _create_cached_predictor(member_set, table.take(indices).native)
    columns = [output.target_index or 0] if member_set.has_several_outputs else slice(None)
    if thresholds is None:
        thresholds = OutlierThresholds.from_out_of_bag_outputs(
            predict(is_raw=False)[:, :, columns], weights, is_out_of_bag
        )
    # Listed models have no out-of-bag rows, and agree on those that all of them memorized.
    is_list = ensemble is None and has_several_members
    if is_list and not any(member.has_custom_code for member in member_set.members):
        masked_rows = sample_masked_rows(table, N_THRESHOLD_ROWS, rng)
        predict_masked = _create_cached_predictor(member_set, masked_rows)
        masked_variance = OutlierThresholds.from_outputs(
            predict_masked(is_raw=False)[:, :, columns], weights
        ).variance
        if masked_variance > _MEMORIZATION_RATIO * thresholds.variance:
            thresholds = thresholds._replace(variance=masked_variance)
            predict = predict_masked
    if needs_output_thresholds and has_several_members:
        with suppress(ValueError):  # a probability of 0 or 1 has no log-odds
            outputs = predict(is_raw=output.is_raw)
            variances = [
                OutlierThresholds.from_out_of_bag_outputs(
                    label_outputs, weights, is_out_of_bag
                ).variance
                for label_outputs in np.split(outputs, outputs.shape[2], axis=2)
            ]
            predicted_class_variance = thresholds.variance
            if output.is_raw:
                predicted_class_variance = OutlierThresholds.from_out_of_bag_outputs(
                    outputs, weights, is_out_of_bag
                ).variance
            variance_by_output = np.array([*variances, predicted_class_variance])
            return UncertaintyThresholds(*thresholds, variance_by_output)
    return UncertaintyThresholds(*thresholds)
