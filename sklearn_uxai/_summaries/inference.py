"""The error model of an `Attributions`, from which intervals and rank tests are computed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.member_error import MemberError
from sklearn_uxai._statistics.members import compute_member_mean
from sklearn_uxai._statistics.resampling import INFERENCE_SCOPES

if TYPE_CHECKING:
    from sklearn_uxai._results.attributions import Attributions


def create_attribution_inference(
    result: Attributions, over: str = "auto", allowed_scopes: tuple[str, ...] = INFERENCE_SCOPES
) -> AttributionInference:
    """Return the error model of `result` for `over`, which is "auto" or in `allowed_scopes`."""
    return create_unchecked_inference(result, result.retraining.resolve_scope(over, allowed_scopes))


def create_unchecked_inference(result: Attributions, scope: str) -> AttributionInference:
    """Return the error model for `scope`, even if there are too few units for an interval."""
    return AttributionInference(
        result.values,
        result.member_values,
        result.standard_error,
        result.retraining,
        scope,
        reference_values=result.reference_values,
        value_frequencies=result.value_frequencies,
    )


def estimate_member_error(result: Attributions, feature_index: int, scope: str) -> MemberError:
    """Return one feature's `MemberError`, without a pass over the other features' members."""
    design = result.retraining
    if not design.allows_for_bias(scope):
        return MemberError.create_zero((len(result), 1))
    member_mean = result.values.copy()
    member_mean[:, feature_index] = compute_member_mean(
        result.member_values[:, :, feature_index], design.weights
    )
    member_error = MemberError.from_moments(
        member_mean, result.member_std**2, result.reference_values, result.value_frequencies, design
    )
    return member_error.select_entries(np.s_[:, [feature_index]])
