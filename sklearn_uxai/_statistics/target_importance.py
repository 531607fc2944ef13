"""A feature's importance, averaged over the classes or outputs that one set of rows explains.

Each row counts once for each target, within one sampling unit, and each member's deviations in all
targets form one replicate. So the errors keep their correlation between targets, which is strong
where probabilities sum to 1.

benchmarks/wide.py checks the coverage of the intervals.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sklearn_uxai._statistics.importance import (
    ImportanceEstimate,
    RowSample,
    sum_retraining_errors,
)
from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.member_error import MemberError
from sklearn_uxai._statistics.no_effect import combine_pvalues
from sklearn_uxai._typing import Floats


def estimate_mean_importance(
    inferences: Sequence[AttributionInference], rows: RowSample
) -> ImportanceEstimate:
    """Return the mean over targets of each feature's importance, given one inference for each."""
    if len(inferences) == 1:
        return ImportanceEstimate.from_inference(inferences[0], rows)
    target_estimates = [ImportanceEstimate.from_inference(x, rows) for x in inferences]
    estimate = _estimate_stacked_importance(inferences, rows)
    # One noise correction for all targets is too small if a feature acts on only some of them.
    # A correction for each is too small if it acts on none, since each result is clipped at zero.
    mean_values = np.mean([x.values for x in target_estimates], axis=0)
    # Negative `squares` give negative roots, so that noise does not raise the interval's lower end.
    squares = np.array([x.errors.squares[0] for x in target_estimates])
    low_values = np.mean(np.sign(squares) * np.sqrt(np.abs(squares)), axis=0).clip(min=0)

    def shrink_estimate(stacked: ImportanceEstimate) -> ImportanceEstimate:
        """Scale the values to `mean_values`, and the lower bound's center to `low_values`."""
        value_fractions = _compute_fractions(mean_values, estimate.values)
        low_fractions = _compute_fractions(np.square(low_values), estimate.errors.squares[0])
        low_squares, high_squares = stacked.errors.squares
        errors = replace(
            stacked.errors, squares=np.array([low_squares * low_fractions, high_squares])
        )
        return replace(stacked, values=stacked.values * value_fractions, errors=errors)

    return replace(
        shrink_estimate(estimate),
        candidates=tuple(map(shrink_estimate, estimate.candidates)),
        pvalues=combine_pvalues(np.array([x.pvalues for x in target_estimates])),
    )


def _compute_fractions(numerators: Floats, denominators: Floats) -> Floats:
    """Return the ratios of non-negative numbers, or 1 where `numerators >= denominators`."""
    is_less = numerators < denominators
    return np.divide(numerators, denominators, out=np.ones_like(numerators), where=is_less)


def _estimate_stacked_importance(
    inferences: Sequence[AttributionInference], rows: RowSample
) -> ImportanceEstimate:
    """Return the importance over all (target, row) pairs, without copying the members' values."""
    n_targets = len(inferences)
    design = inferences[0].design
    over = inferences[0].over
    member_error = None
    if design.allows_for_bias(over):
        target_errors = zip(*(x.member_error for x in inferences), strict=True)
        member_error = MemberError(*map(np.concatenate, target_errors))
    return ImportanceEstimate.from_summed_errors(
        np.concatenate([x.center for x in inferences]),
        np.concatenate([x.standard_error for x in inferences]),
        RowSample(np.tile(rows.weights / n_targets, n_targets), np.tile(rows.units, n_targets)),
        sum_retraining_errors(inferences, rows.weights / n_targets, absolute=True),
        design,
        over,
        member_error=member_error,
    )
