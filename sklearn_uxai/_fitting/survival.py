"""Validates `time`, and finds each member's survival probability at that time."""

from functools import partial
from numbers import Real
from typing import cast

import numpy as np
from sklearn.utils import check_scalar

from sklearn_uxai._engine.membership import compute_in_bag_mask
from sklearn_uxai._ensemble.fit_params import get_sample_weights
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._fitting.options import TrainingData
from sklearn_uxai._models.adapter import apply_steps, get_model_name
from sklearn_uxai._models.survival import SurvivalOutput
from sklearn_uxai._statistics.survival import CoxLikelihood, SurvivalOutcomes
from sklearn_uxai._typing import Floats, Indices

# Replaces the logarithm of a zero hazard, where a subsample has no event by `time`.
_MIN_LOG_HAZARD = -700.0


def fit_survival_outputs(
    member_set: MemberSet, data: TrainingData, time: float, is_frozen: bool
) -> tuple[SurvivalOutput, ...]:
    """Return each member's output. A missing baseline hazard is fitted to that member's rows."""
    check_scalar(time, "time", Real, min_val=0, include_boundaries="neither")
    model = member_set.members[0].model
    if member_set.survival_scale is None:
        raise ValueError(
            f"time={time} needs a survival model, but got {get_model_name(model)}. Use time=None."
        )
    outcomes = None if data.y is None else SurvivalOutcomes.from_target(data.y)
    _check_follow_up(time, outcomes, getattr(model, "unique_times_", None))
    weights = get_sample_weights(data.fit_params, len(data.table))

    def estimate_log_baseline(rows: Indices, margins: Floats) -> float:
        # `_check_follow_up` requires y for a model that stores no times.
        member_outcomes = cast(SurvivalOutcomes, outcomes).take(rows)
        likelihood = CoxLikelihood(member_outcomes, None if weights is None else weights[rows])
        return likelihood.compute_log_baseline(margins, time)

    is_in_bag = compute_in_bag_mask(member_set, data.table, is_frozen)
    outputs = []
    for i, member in enumerate(member_set.members):
        rows = np.arange(len(data.table))
        if is_in_bag is not None and is_in_bag[i].any():
            rows = rows[is_in_bag[i]]
        encoded = apply_steps(member.steps, data.table.take(rows).native)
        curve = member.adapter.get_survival_curve(
            member.model, time, encoded, partial(estimate_log_baseline, rows)
        )
        if curve:
            curve = curve._replace(shift=max(float(curve.shift), _MIN_LOG_HAZARD))
        outputs.append(SurvivalOutput(float(time), curve))
    return tuple(outputs)


def _check_follow_up(
    time: float, outcomes: SurvivalOutcomes | None, model_times: Floats | None
) -> None:
    """Raise unless `time` lies where the training rows say something about survival."""
    if model_times is not None:
        first_time = model_times[0]
        last_time = model_times[-1]
    if outcomes is not None:
        first_time = outcomes.times[outcomes.events].min(initial=np.inf)
        last_time = outcomes.times.max()
    elif model_times is None:
        raise ValueError(
            f"time={time} needs the training outcomes, because the model stores no follow-up "
            "times, but y is None. Pass fit the X and y that the model was trained on."
        )
    if not first_time <= time <= last_time:
        raise ValueError(
            f"time must lie between the first event, at {first_time:g}, and the end of follow-up, "
            f"at {last_time:g}, got time={time}."
        )
