"""The interface of ranking procedures, and the outcome that they return."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._statistics.ranks import RankingCriterion
from sklearn_uxai._typing import Floats, Indices, Mask


@dataclass(eq=False)
class RankingOutcome:
    """The rankings of one batch, which a procedure fills in as rows finish."""

    order: Indices  # (n_rows, k)
    n_verified: Indices
    blocking: Indices  # (n_rows, 2)
    out_of_budget: Mask
    n_evaluations: Indices
    member_values: Floats
    standard_error: Floats
    methods: set[str]
    tail_allowance: Floats | float = 0.0  # as for `AttributionInference`
    n_analyses: int = 1

    @classmethod
    def create_unverified(cls, game: Game, n_rows: int, k: int) -> Self:
        """Return an outcome in which nothing is verified."""
        return cls(
            order=np.zeros((n_rows, k), np.intp),
            n_verified=np.zeros(n_rows, np.intp),
            blocking=np.full((n_rows, 2), -1),
            out_of_budget=np.zeros(n_rows, bool),
            n_evaluations=np.zeros(n_rows, np.intp),
            member_values=np.zeros((game.n_members, n_rows, game.n_features)),
            standard_error=np.zeros((n_rows, game.n_features)),
            methods=set(),
        )


class RankingProcedure(Protocol):
    """A ranking method that has been prepared for one game."""

    criterion: RankingCriterion
    batch_size: int

    def rank_batch(self, batch: Batch) -> RankingOutcome:
        """Rank the features of each row, independently of the batch's other rows."""
