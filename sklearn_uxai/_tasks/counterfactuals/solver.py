"""Searches for edits with a safety margin, and without one for the rows where that fails."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._results.base import per_row
from sklearn_uxai._tasks.counterfactuals.donors import NO_DONOR, Donors
from sklearn_uxai._tasks.counterfactuals.goals import Goal
from sklearn_uxai._tasks.counterfactuals.search import EditSearch
from sklearn_uxai._typing import Floats, Indices, Mask


@dataclass(frozen=True, kw_only=True)
class CounterfactualArrays:
    """The search's results for a batch. A last axis of length 2 is before and after the edits."""

    donor_indices: Indices = per_row()  # (row, feature): the donor of each edit, or NO_DONOR
    is_found: Mask = per_row()
    has_margin: Mask = per_row()
    label_indices: Indices = per_row()  # (row, 2)
    member_outputs: Floats = per_row(axis=1)  # (member, row, 2)


class CounterfactualSolver:
    """Runs the search with a margin, and then the relaxed search."""

    def __init__(
        self, game: Game, create_goal: Callable[[Game], Goal], donors: Donors, max_changes: int
    ) -> None:
        goal = create_goal(game)
        self._search = EditSearch(goal, donors, donors.coarse_grid, max_changes)
        # Only the rows for which the first search fails need this one, so it can try more values.
        self._relaxed_search = EditSearch(
            goal.without_margin(), donors, donors.dense_grid, max_changes
        )
        self.batch_size = self._search.batch_size

    def solve_batch(self, batch: Batch) -> CounterfactualArrays:
        """Return each row's edits, whether it meets the goal, and the outputs before and after."""
        goal = self._search.goal
        is_found = goal.is_met_initially(batch)
        original_outputs = batch.all_outputs
        new_outputs = original_outputs.copy()
        donor_indices = np.full((len(batch), batch.game.n_features), NO_DONOR)
        has_margin = np.zeros(len(batch), bool)
        for search in (self._search, self._relaxed_search):
            rows, candidates, outputs = search.find_edits(batch, np.flatnonzero(~is_found))
            is_found[rows] = True
            donor_indices[rows] = candidates
            new_outputs[:, rows] = outputs
            has_margin[rows] = search.goal.has_margin
        return CounterfactualArrays(
            donor_indices=donor_indices,
            is_found=is_found,
            has_margin=has_margin | (is_found & (goal.compute_violation(new_outputs) <= 0)),
            label_indices=np.column_stack(
                [goal.get_label_indices(original_outputs), goal.get_label_indices(new_outputs)]
            ),
            member_outputs=np.stack(
                [goal.select_outputs(original_outputs), goal.select_outputs(new_outputs)], axis=2
            ),
        )
