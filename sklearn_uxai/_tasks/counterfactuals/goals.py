"""The conditions that a changed row must meet. Outputs are (member, row, label) arrays.

The search targets each goal with a safety margin, so that retrained members still meet it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from sklearn_uxai._engine.thresholds import UncertaintyThresholds
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.encoding import Encoding
from sklearn_uxai._game.game import Game
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._statistics.members import (
    compute_mean_prediction,
    compute_member_mean,
    compute_member_variance,
)
from sklearn_uxai._typing import Floats, Indices, Mask

# Returns the rows, in the container that the members with an encoding take.
EncodedRowGetter = Callable[[Encoding], Any]

# With the margin, the variance must fall to this fraction of its threshold, since another ensemble
# estimates it with error. benchmarks/counterfactuals.py checks validity on retrained ensembles.
_VARIANCE_THRESHOLD_FRACTION = 0.3
# The nominal probability that some member of a retrained ensemble misses a goal that was met with
# the margin. benchmarks/counterfactuals.py checks that validity too.
_FAILURE_PROBABILITY = 0.001
# Caps the margin, in standard deviations, since Student's quantile is very large for few members.
# tests/estimators/test_counterfactuals.py runs such ensembles; no benchmark checks their validity.
_MAX_MARGIN_DEVIATIONS = 6.0
# Added to probabilities, so that values near zero do not dominate the variance of their logarithms.
# benchmarks/counterfactuals.py checks validity for a class.
_PROBABILITY_OFFSET = 0.01
# The log-odds that a class needs under the argmax rule: positive, so that a tie does not count.
_MIN_LOG_ODDS = 1e-9
# Bounds the background rows that are predicted to detect a custom decision threshold.
# tests/estimators/test_counterfactuals.py checks members that have one.
_MAX_THRESHOLD_ROWS = 256


class Goal(ABC):
    """A condition on the output at `label_index`, or if None, on each row's most probable class."""

    # Whether `compute_violation` includes the safety margin.
    has_margin = True
    # Whether only `is_met`, and not the sign of the violation, can accept a candidate.
    needs_predictions = False

    def __init__(self, game: Game, label_index: int | None) -> None:
        self.game = game
        self._label_index = label_index

    def without_margin(self) -> Self:
        """Return a copy whose violation is zero as soon as the current members meet the goal."""
        goal = copy(self)
        goal.has_margin = False
        return goal

    def is_met_initially(self, batch: Batch) -> Mask:
        """Mark the rows that need no change."""
        return self.is_met(batch.all_outputs, batch.inputs.get_encoded_rows)

    def get_label_indices(self, outputs: Floats) -> Indices:
        """Return the index of the label that the goal applies to, for each row."""
        if self._label_index is None:
            return compute_mean_prediction(outputs, self.game.weights).argmax(axis=1)
        return np.full(outputs.shape[1], self._label_index)

    def select_outputs(self, outputs: Floats) -> Floats:
        """Return the (member, row) outputs at `get_label_indices`."""
        return outputs[:, np.arange(outputs.shape[1]), self.get_label_indices(outputs)]

    @abstractmethod
    def is_met(self, outputs: Floats, get_encoded_rows: EncodedRowGetter) -> Mask:
        """Mark the rows that meet the goal for the current members, with no margin."""

    @abstractmethod
    def compute_violation(self, outputs: Floats) -> Floats:
        """Return each row's constraint violation, which is at most zero if it is feasible."""


class CertaintyGoal(Goal):
    """The members' variance must not exceed the uncertainty threshold."""

    def __init__(self, game: Game, thresholds: UncertaintyThresholds) -> None:
        label_index, self._max_variance = thresholds.get_variance_threshold(game)
        super().__init__(game, label_index)
        self._thresholds = thresholds

    def is_met_initially(self, batch: Batch) -> Mask:
        return ~self._thresholds.find_uncertain_rows(batch)

    def is_met(self, outputs: Floats, get_encoded_rows: EncodedRowGetter) -> Mask:
        return self._compute_variances(outputs) <= self._max_variance

    def compute_violation(self, outputs: Floats) -> Floats:
        fraction = _VARIANCE_THRESHOLD_FRACTION if self.has_margin else 1
        return self._compute_variances(outputs) - self._max_variance * fraction

    def _compute_variances(self, outputs: Floats) -> Floats:
        return self.game.member_weights.compute_variance(self.select_outputs(outputs))


class UnanimousGoal(Goal):
    """A constraint on every member and, with the margin, on a prediction bound for new members."""

    def __init__(self, game: Game, label_index: int | None, is_retrained: bool) -> None:
        super().__init__(game, label_index)
        self._margin_deviations = 0.0
        if is_retrained:
            # Student's prediction bound for one new member, Bonferroni-corrected for n of them.
            n = np.count_nonzero(game.member_weights.for_variance)
            deviations = stdtrit(n - 1, 1 - _FAILURE_PROBABILITY / n) * np.sqrt(1 + 1 / n)
            self._margin_deviations = min(deviations, _MAX_MARGIN_DEVIATIONS)

    def _compute_slack_violation(self, slack: Floats) -> Floats:
        """Return each row's violation of the constraint that (member, row) `slack` is >= 0."""
        min_slack = slack.min(axis=0)
        if self._margin_deviations and self.has_margin:
            weights = self.game.member_weights.for_variance
            member_std = np.sqrt(compute_member_variance(slack, weights))
            lower_bound = compute_member_mean(slack, weights) - self._margin_deviations * member_std
            min_slack = np.minimum(min_slack, lower_bound)
        return -min_slack


class RangeGoal(UnanimousGoal):
    """Every member's output must lie between `low` and `high`."""

    def __init__(
        self, game: Game, label_index: int | None, is_retrained: bool, low: float, high: float
    ) -> None:
        super().__init__(game, label_index, is_retrained)
        self._low = low
        self._high = high

    def is_met(self, outputs: Floats, get_encoded_rows: EncodedRowGetter) -> Mask:
        predictions = self.select_outputs(outputs)
        return np.asarray(((self._low <= predictions) & (predictions <= self._high)).all(axis=0))

    def compute_violation(self, outputs: Floats) -> Floats:
        predictions = self.select_outputs(outputs)
        violations = [
            self._compute_slack_violation(sign * (predictions - bound))
            for sign, bound in ((1, self._low), (-1, self._high))
            if np.isfinite(bound)
        ]
        return np.max(violations, axis=0)


class ClassGoal(UnanimousGoal):
    """Every member's `predict` must return the class at `label_index`."""

    def __init__(self, game: Game, label_index: int, is_retrained: bool) -> None:
        super().__init__(game, label_index, is_retrained)
        # A member with a tuned threshold needs log-odds other than zero, estimated from its votes.
        rows = slice(None, None, game.n_background // _MAX_THRESHOLD_ROWS + 1)
        log_odds = self._compute_log_odds(game.background_outputs[:, rows])
        votes = self._predict_votes(lambda encoding: encoding.background.take(rows).native)
        has_custom_rule = np.where(votes, log_odds < 0, log_odds > 0).any(axis=1)
        thresholds = np.where(votes, log_odds, log_odds.max(axis=1, keepdims=True)).min(axis=1)
        self._required_log_odds = np.where(has_custom_rule, thresholds, _MIN_LOG_ODDS)[:, None]
        self._has_custom_decision_rule = bool(has_custom_rule.any())

    def without_margin(self) -> Self:
        goal = super().without_margin()
        # `_required_log_odds` only estimates a member's decision threshold.
        goal.needs_predictions = self._has_custom_decision_rule
        return goal

    def _compute_log_odds(self, outputs: Floats) -> Floats:
        """Return the class's log-odds against the best other, whose variance is more uniform."""
        scores = outputs
        if not self.game.output.is_raw:
            scores = np.log(outputs.clip(min=0) + _PROBABILITY_OFFSET)
        other_scores = np.delete(scores, self._label_index or 0, axis=2)
        return self.select_outputs(scores) - other_scores.max(axis=2)

    def _predict_votes(self, get_encoded_rows: EncodedRowGetter) -> Mask:
        """Return whether each member predicts the class, as (member, row)."""
        game = self.game
        votes: dict[int, Mask] = {}
        for encoding, members in game.group_by_encoding(range(game.n_members)).items():
            rows = apply_steps(encoding.remaining_steps, get_encoded_rows(encoding))
            votes |= {i: replace(game.members[i], steps=()).predict_votes(rows) for i in members}
        return np.array([votes[i][:, self._label_index] for i in sorted(votes)])

    def is_met(self, outputs: Floats, get_encoded_rows: EncodedRowGetter) -> Mask:
        return np.asarray(self._predict_votes(get_encoded_rows).all(axis=0))

    def compute_violation(self, outputs: Floats) -> Floats:
        slack = self._compute_log_odds(outputs) - self._required_log_odds
        return self._compute_slack_violation(slack)
