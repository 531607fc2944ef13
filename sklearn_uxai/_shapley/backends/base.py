"""The interfaces of the backends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from sklearn_uxai._background.base import WeightedIndices
from sklearn_uxai._compiled.kernel import allocate_aligned_zeros
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._shapley.kernels.masked_rows import MaskedRowCalls
from sklearn_uxai._shapley.kernels.permutations import PermutationBatch
from sklearn_uxai._shapley.kernels.reduction import VALUES, Reduction, compute_coalition_weights
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._typing import Floats, Indices, Mask

# Member indices, each with an array. By default it holds (row, draw, output, feature) replicates.
Replicates = Iterator[tuple[int, Floats]]

# The first round of permutations repeats a smaller background, to have enough draws for a variance.
# tests/explainers/test_sampling.py checks the coverage, with 1 and with 100 background rows.
MIN_FIRST_ROUND_ROWS = 100
# The tree kernel pads the coalitions of a pair to a vector of 2**3 entries.
_MIN_WORKSPACE_PLAYERS = 3


def count_first_round_rows(game: Game) -> int:
    """Count the background rows of the first round, which repeats each of them equally often."""
    return math.ceil(MIN_FIRST_ROUND_ROWS / game.n_background) * game.n_background


class RankingDraws(NamedTuple):
    """Draws for a ranking. A backend uses either the coalitions or the permutations."""

    background_rows: Indices
    coalitions: Mask  # (draw, feature)
    permutations: PermutationBatch


class Backend(ABC):
    """An algorithm for the Shapley values of some of a game's members.

    Attributes
    ----------
    member_indices : list of int
        The index of one extracted member, or those of black-box members that share masked rows.
    features : ndarray
        The indices of the features that the members use.
    has_closed_form : bool
        Whether exact values need no enumeration of coalitions.
    coalitions_per_prediction : int
        The approximate number of coalitions that it evaluates in the time of one prediction.
    has_black_box_submodel : bool
        Whether it decomposes a member, and evaluates one of the submodels as a black box.
    visits_every_pair : bool
        Whether even the closed form takes time for each pair of a row and a background row.
    supports_interactions : bool
        Whether `compute_interactions` is available.
    batch_size : int
        The number of rows that repays the overhead of a call.
    steps_per_row : float
        The splits or columns that a closed form visits for each row. Infinite for other methods.
    is_usable : bool
        False if the kernels would lose precision, or overflow their indices.
    background_selection : WeightedIndices
        The background rows against which it computes exact values.
    """

    member_indices: list[int]
    features: Indices
    has_closed_form = False
    coalitions_per_prediction = 1
    has_black_box_submodel = False
    visits_every_pair = False
    supports_interactions = True
    batch_size = 64
    steps_per_row = np.inf
    is_usable = True

    def __init__(self, game: Game) -> None:
        self.game = game
        self.background_selection = WeightedIndices(
            np.arange(game.n_background), game.background.weights
        )

    def with_background_subsample(
        self, subsample: WeightedIndices, member_indices: list[int]
    ) -> Self:
        """Return a copy that serves `member_indices`, against a subsample of the background."""
        backend = copy(self)
        backend.background_selection = subsample
        backend.member_indices = member_indices
        vars(backend).pop("background_groups", None)
        return backend

    @cached_property
    def background_groups(self) -> tuple[Floats, list[Self]]:
        """The total weight of each group of `background_selection`, and a backend against it."""
        groups = self.background_selection.split_into_groups()
        return np.array([group.weights.sum() for group in groups]), [
            self.with_background_subsample(
                WeightedIndices(rows, weights / weights.sum()), self.member_indices
            )
            for rows, weights in groups
        ]

    @property
    def uses_background_mean(self) -> bool:
        """Whether exact values need only the background's mean, whatever its number of rows."""
        return False

    @property
    def typical_coalition_count(self) -> float:
        """The mean number of distinct coalitions for a pair of background rows."""
        difference_counts = self.game.typical_differences[:, self.features].sum(axis=1)
        return float(np.mean(2.0**difference_counts))

    @property
    @abstractmethod
    def is_cheap_to_enumerate(self) -> bool:
        """Whether exact values cost little more than the first round of permutations."""

    @abstractmethod
    def get_method_names(self, suffix: str) -> set[str]:
        """Return the method names for results, given the suffix "exact" or "sampling"."""

    @abstractmethod
    def write_exact_values(self, batch: Batch, values: Floats) -> None:
        """Write the members' exact values into zeros of shape (member, row, output, feature)."""

    @abstractmethod
    def compute_interactions(self, batch: Batch) -> Replicates:
        """Yield each member's exact (row, pair) interactions, for the batch's single output."""

    @abstractmethod
    def sample_contributions(
        self, batch: Batch, row_indices: Indices, permutations: PermutationBatch
    ) -> Replicates:
        """Yield the marginal contributions, averaged over each permutation and its reverse."""

    @abstractmethod
    def sample_ranking_replicates(
        self, batch: Batch, row_indices: Indices, draws: RankingDraws, is_required: Mask | None
    ) -> Replicates:
        """Yield replicates against single background rows.

        A black-box backend computes only the (row, draw, feature) entries in `is_required`. The
        other backends compute all entries, and accept None.
        """

    def compute_single_reference_values(
        self, batch: Batch, row_indices: Indices, permutations: PermutationBatch
    ) -> Replicates:
        """Yield replicates against each permutation's background row: exact ones, if cheap."""
        return self.sample_contributions(batch, row_indices, permutations)

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        """Return the function that computes a member's coalition values."""
        return batch.create_value_function(member_index)


class CoalitionOutputBackend(Backend):
    """A backend that can return the outputs of single coalitions, for another model to blend."""

    # False where a model exceeds the limits of the kernels that do so.
    supports_coalition_outputs = True

    @abstractmethod
    def evaluate_permutation_steps(
        self,
        batch: Batch,
        row_indices: Indices,
        permutations: PermutationBatch,
        calls: MaskedRowCalls,
    ) -> Replicates:
        """Yield the (step, output) outputs at the permutation steps that `calls` lists."""

    @abstractmethod
    def evaluate_coalitions(
        self, batch: Batch, row_indices: Indices, background_indices: Indices, coalitions: Mask
    ) -> Replicates:
        """Yield the outputs of coalitions that cover most subsets of a few features."""


def create_reduction(
    link: int,
    curve: Floats,
    targets: Indices,
    bins: Indices,
    weights: Floats,
    out: Floats,
    max_players: int,
    reduction_kind: int = VALUES,
) -> Reduction:
    """Return a `Reduction` with a workspace for pairs that differ on up to `max_players`."""
    n_players = max(max_players, _MIN_WORKSPACE_PLAYERS)
    workspace = (
        np.empty(n_players + 1, np.intp),
        allocate_aligned_zeros(1 << n_players),
        compute_coalition_weights(n_players),
        np.empty(n_players),
    )
    return Reduction(reduction_kind, link, curve, targets, bins, weights, out, *workspace)
