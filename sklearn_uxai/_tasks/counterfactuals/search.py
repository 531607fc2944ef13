"""A forward and a backward search over edits, and a local refinement of the cheapest result.

A candidate is *feasible* if its constraint violation is at most zero. Each row's search is a
generator that yields candidates and is sent their violations. So the candidates of many rows are
predicted in one call, and no row affects another.
"""

from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from typing import cast

import numpy as np
from sklearn.utils import gen_batches

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._tasks.counterfactuals.donors import NO_DONOR, Donors
from sklearn_uxai._tasks.counterfactuals.edited_rows import EditedRows
from sklearn_uxai._tasks.counterfactuals.goals import Goal
from sklearn_uxai._typing import Floats, Indices, Mask

# Yields candidates, receives their violations, and returns its result, or None if it fails.
RowSearch = Generator[Indices, Floats, Indices | None]

# The next six trade time against the number of edits, the distance moved and the distance to the
# data, all of which benchmarks/counterfactuals.py checks.

# The candidates that the forward search extends, since the best single edit may lead nowhere.
_BEAM_WIDTH = 4
# The nearest donors, feasible ones first, whose values are tried so as to stay near the data.
_N_NEIGHBORS = 50
# Bounds the edits that the forward search retains after its first step, overall and as the best
# of a feature, since it tries each on the whole beam.
_MAX_RETAINED_EDITS = 48
# Bounds the feasible candidates whose cost is computed, as that needs a distance to every donor.
_MAX_SCORED_CANDIDATES = 256
# The cost of each edit, in units of the distance moved, which favors fewer edits.
_EDIT_COST = 0.3
# The cost of distance from the nearest donor, in the same units, which favors plausible rows.
_PLAUSIBILITY_WEIGHT = 4.0

# A smaller reduction of the cost is rounding error, on which the refinement might not terminate.
_MIN_COST_REDUCTION = 1e-9
# Keeps the violation of an infeasible candidate above zero.
_MIN_VIOLATION = 1e-12
# Bounds the memory of one call to the members.
_ROWS_PER_CHUNK = 2**14
# Bounds the concurrent searches times n_features ** 2, with which their candidates' memory grows.
_CONCURRENT_FEATURE_PAIRS = 2**18
# Enough searches to amortize the overhead of a call to the members.
_MAX_CONCURRENT_SEARCHES = 128
# A batch has this many rows for each concurrent search, so that those that end are replaced.
_BATCH_ROWS_PER_SEARCH = 16


class EditSearch:
    """Finds a few edits that make a row feasible, stay near the data, and are all necessary."""

    def __init__(
        self, goal: Goal, donors: Donors, initial_grid: dict[int, Indices], max_changes: int
    ) -> None:
        game = goal.game
        self.goal = goal
        self._donors = donors
        self._initial_grid = initial_grid
        self._max_changes = max_changes
        self._is_donor_feasible = goal.compute_violation(game.background_outputs) <= 0
        self._max_concurrent_searches = int(
            np.clip(_CONCURRENT_FEATURE_PAIRS // game.n_features**2, 1, _MAX_CONCURRENT_SEARCHES)
        )
        self.batch_size = _BATCH_ROWS_PER_SEARCH * self._max_concurrent_searches

    def find_edits(self, batch: Batch, rows: Indices) -> tuple[Indices, Indices, Floats]:
        """Return the `rows` that meet the goal after edits, their candidates, and their outputs."""
        candidate_by_row = {}
        if len(rows):
            edited_rows = EditedRows(batch)
            points = self._donors.to_points(batch.rows)
            candidate_by_row = dict(self._run_searches(edited_rows, points, rows))
        if not candidate_by_row:
            return rows[:0], np.empty((0, batch.game.n_features), np.intp), batch.all_outputs[:, :0]
        rows = np.array(list(candidate_by_row))
        candidates = np.array(list(candidate_by_row.values()))
        outputs, is_met = self._predict_edited_rows(edited_rows, rows, candidates)
        return rows[is_met], candidates[is_met], outputs[:, is_met]

    def _predict_edited_rows(
        self, edited_rows: EditedRows, rows: Indices, candidates: Indices
    ) -> tuple[Floats, Mask]:
        """Return the original models' outputs for the edited rows, and which meet the goal."""
        game = self.goal.game
        table = edited_rows.build_table(rows, candidates)
        encoded = {encoding: encoding.encode_rows(table).native for encoding in set(game.encodings)}
        outputs = game.predict(encoded.__getitem__)
        return outputs, self.goal.is_met(outputs, encoded.__getitem__)

    def _run_searches(
        self, edited_rows: EditedRows, points: Floats, rows: Indices
    ) -> Iterator[tuple[int, Indices]]:
        """Yield each row whose search succeeds with its candidate, with bounded concurrency."""
        searches = {row: self._search_row(points[row]) for row in rows.tolist()}
        pending_rows = iter(searches)
        violations_by_row: dict[int, Floats | None] = {}
        while True:
            # A generator is started by sending it None.
            start_count = self._max_concurrent_searches - len(violations_by_row)
            violations_by_row |= dict.fromkeys(islice(pending_rows, start_count))
            if not violations_by_row:
                return
            candidates_by_row = {}
            for row, violations in violations_by_row.items():
                try:
                    candidates_by_row[row] = searches[row].send(cast(Floats, violations))
                except StopIteration as stop:
                    if stop.value is not None:
                        yield row, stop.value
            violations_by_row = dict(self._compute_violations(edited_rows, candidates_by_row))

    def _compute_violations(
        self, edited_rows: EditedRows, candidates_by_row: dict[int, Indices]
    ) -> Mapping[int, Floats]:
        """Return the violations of each row's candidates, which are all predicted together."""
        if not candidates_by_row:
            return {}
        candidate_counts = list(map(len, candidates_by_row.values()))
        rows = np.repeat(list(candidates_by_row), candidate_counts)
        candidates = np.concatenate(list(candidates_by_row.values()))
        output_chunks = edited_rows.predict_outputs(rows, candidates)
        violations = np.concatenate(list(map(self.goal.compute_violation, output_chunks)))
        if self.goal.needs_predictions:
            is_met = np.concatenate(
                [
                    self._predict_edited_rows(edited_rows, rows[chunk], candidates[chunk])[1]
                    for chunk in gen_batches(len(rows), _ROWS_PER_CHUNK)
                ]
            )
            # Softplus preserves the order of the infeasible candidates, which guides the search.
            violations = np.where(is_met, 0.0, np.logaddexp(violations, 0) + _MIN_VIOLATION)
        row_violations = np.split(violations, np.cumsum(candidate_counts)[:-1])
        return dict(zip(candidates_by_row, row_violations, strict=True))

    def _search_row(self, point: Floats) -> RowSearch:
        """Run both searches from `point`, and return the one refined candidate."""
        distances = self._donors.compute_distances(point[None])[0]
        neighbors = np.lexsort((distances, ~self._is_donor_feasible))[:_N_NEIGHBORS]
        forward_candidates = yield from self._search_forward(point, neighbors)
        backward_candidates = yield from self._search_backward(point, neighbors)
        feasible = [x for x in (forward_candidates, backward_candidates) if x is not None]
        if not feasible:
            return None
        return (yield from self._refine_candidates(point, neighbors, np.concatenate(feasible)))

    def _search_forward(self, point: Floats, neighbors: Indices) -> RowSearch:
        """Add edits by beam search while the violation falls, until candidates are feasible."""
        edits = self._donors.list_edits(point, neighbors, self._initial_grid)
        beam = np.full((1, self._donors.n_features), NO_DONOR)
        min_violation = np.inf
        for step in range(self._max_changes):
            beam_indices, edit_indices = np.nonzero(beam[:, edits[:, 0]] < 0)
            if not len(beam_indices):
                break
            candidates = _apply_edits(beam[beam_indices], edits[edit_indices])
            if step > 0:
                candidates = np.unique(candidates, axis=0)
            violations = yield candidates
            if (violations <= 0).any():
                return candidates[violations <= 0]
            if violations.min() >= min_violation:
                break
            order = np.argsort(violations, kind="stable")
            min_violation = violations.min()
            beam = candidates[order[:_BEAM_WIDTH]]
            if step == 0:
                edits = _select_best_edits(edits[order])
        return None

    def _search_backward(self, point: Floats, neighbors: Indices) -> RowSearch:
        """Copy every allowed value from a neighbor, and revert the edits that are unnecessary.

        This stays near the data, and finds edits that reduce the violation only in combination.
        """
        candidates = self._donors.create_copy_candidates(point, neighbors)
        violations = yield candidates
        if (violations > 0).all():
            return None
        best = candidates[np.argmax(violations <= 0)]
        n_features = len(best)
        while len(edited_features := np.flatnonzero(best >= 0)) > 1:
            is_reverted = edited_features[:, None] == np.arange(n_features)
            violations = yield np.where(is_reverted, NO_DONOR, best)
            if (violations > 0).all():
                break
            # Revert the least necessary edit, then the two least necessary, and so on, and keep
            # the feasible candidate that reverts the most.
            edit_count = len(edited_features)
            revert_order = edited_features[np.argsort(violations, kind="stable")]
            revert_ranks = np.full(n_features, n_features)
            revert_ranks[revert_order] = np.arange(edit_count)
            is_reverted = revert_ranks <= np.arange(edit_count - 1)[:, None]
            candidates = np.where(is_reverted, NO_DONOR, best)
            violations = yield candidates
            best = candidates[np.flatnonzero(violations <= 0).max(initial=0)]
        return best[None] if len(edited_features) <= self._max_changes else None

    def _refine_candidates(self, point: Floats, neighbors: Indices, feasible: Indices) -> RowSearch:
        """Take the cheapest of `feasible`, and revert or replace single edits while it stays so."""
        donors = self._donors
        distances = _compute_distances_moved(donors.apply_candidates(point, feasible), point)
        feasible = feasible[np.argsort(distances)[:_MAX_SCORED_CANDIDATES]]
        best = feasible[self._compute_costs(point, feasible).argmin()]
        while True:
            edited_features = np.flatnonzero(best >= 0)
            grid = {feature: donors.fine_grid[feature] for feature in edited_features.tolist()}
            # The last edit is never reverted.
            revertible = edited_features if len(edited_features) > 1 else edited_features[:0]
            reverting_edits = np.column_stack([revertible, np.full_like(revertible, NO_DONOR)])
            edits = np.concatenate([reverting_edits, donors.list_edits(point, neighbors, grid)])
            candidates = _apply_edits(np.tile(best, (len(edits), 1)), edits)
            best_cost = self._compute_costs(point, best[None])
            cost_reductions = best_cost - self._compute_costs(point, candidates)
            # An unnecessary edit would be mistaken for a cause, so it is reverted at any cost.
            cost_reductions[: len(reverting_edits)] = np.inf
            is_cheaper = cost_reductions > _MIN_COST_REDUCTION
            if not is_cheaper.any():
                return best
            candidates = candidates[is_cheaper]
            violations = yield candidates
            if (violations > 0).all():
                return best
            best = candidates[np.where(violations <= 0, cost_reductions[is_cheaper], 0).argmax()]

    def _compute_costs(self, point: Floats, candidates: Indices) -> Floats:
        points = self._donors.apply_candidates(point, candidates)
        costs = _EDIT_COST * (candidates >= 0).sum(axis=1) + _compute_distances_moved(points, point)
        return costs + _PLAUSIBILITY_WEIGHT * self._donors.compute_distances(points).min(axis=1)


def _compute_distances_moved(points: Floats, original_point: Floats) -> Floats:
    """Return Gower's distance from `original_point` to each of `points`."""
    return np.abs(points - original_point).clip(max=1).sum(axis=1)


def _apply_edits(candidates: Indices, edits: Indices) -> Indices:
    """Write one (feature, donor) edit into each of `candidates` in place, and return them."""
    candidates[np.arange(len(candidates)), edits[:, 0]] = edits[:, 1]
    return candidates


def _select_best_edits(sorted_edits: Indices) -> Indices:
    """Return the best edits overall and the best of each feature, given all from best to worst."""
    best_overall = np.arange(len(sorted_edits))[:_MAX_RETAINED_EDITS]
    best_of_features = np.sort(np.unique(sorted_edits[:, 0], return_index=True)[1])
    return sorted_edits[np.union1d(best_overall, best_of_features[:_MAX_RETAINED_EDITS])]
