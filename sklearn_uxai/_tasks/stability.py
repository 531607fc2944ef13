"""Estimates the stability alone, for a search, at a fraction of the cost of attributions.

Stability is a ratio of sums over rows and features, in which the errors of single values cancel.
Each row is therefore explained by one group of the members, from one small sample of draws.
benchmarks/selection.py checks the error and the cost.
"""

from dataclasses import dataclass

import numpy as np

from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.task import Task
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Solver
from sklearn_uxai._results.base import per_row
from sklearn_uxai._shapley.background_sampling import create_low_budget_solver
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats

# The fewest pairs of members in a group.
_MIN_GROUP_PAIRS = 5
# Fewer members make too few groups to save much.
_MIN_MEMBERS = 20


@dataclass(frozen=True)
class StabilityArrays:
    """Each row's squared mean attributions, and variance across members, summed over features."""

    signals: Floats = per_row()
    variances: Floats = per_row()


def can_estimate_stability(engine: Engine[Solver]) -> bool:
    """Return whether the members are enough equally weighted pairs, and the solver has a budget."""
    weights = engine.game.member_weights
    member_count = len(weights.retrained)
    return (
        engine.member_set.ensemble is not None
        and not weights.is_deployed
        and not np.ptp(weights.retrained)
        and member_count % 2 == 0
        and member_count >= _MIN_MEMBERS
        and create_low_budget_solver(engine.get_executor().solver, [0]) is not None
    )


class StabilityTask(Task[Solver, StabilityArrays, float]):
    """Estimates `Attributions.stability`, where `can_estimate_stability` holds."""

    def solve_batch(self, solver: Solver, batch: Batch) -> StabilityArrays:
        member_count = len(batch.game.member_weights.retrained)
        pairs = np.arange(member_count).reshape(-1, 2)
        groups = np.array_split(pairs, len(pairs) // _MIN_GROUP_PAIRS)
        signals = np.zeros(len(batch))
        variances = np.zeros(len(batch))
        for group_index, group in enumerate(groups):
            rows = np.flatnonzero(batch.row_indices % len(groups) == group_index)
            if not len(rows):
                continue
            group_solver = create_low_budget_solver(solver, group.ravel().tolist()) or solver
            estimate = group_solver.estimate_conditional_attributions(batch.take(rows))
            values = estimate.member_values[:, :, 0][group]  # (pair, side, row, feature)
            # Pairs are independent, so their variance shows how much further from zero the mean of
            # this group is than that of all members.
            excess = values.mean(axis=1).var(axis=0, ddof=1) * (1 / len(group) - 1 / len(pairs))
            signals[rows] = (np.square(values.mean(axis=(0, 1))) - excess).sum(axis=1)
            variances[rows] = (values.var(axis=(0, 1)) + excess).sum(axis=1)
        return StabilityArrays(signals, variances * member_count / (member_count - 1))

    def build_result(
        self, arrays: StabilityArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> float:
        root_signal = np.sqrt(arrays.signals.sum(keepdims=True).clip(min=0))
        return engine.design.compute_stability(root_signal, arrays.variances)
