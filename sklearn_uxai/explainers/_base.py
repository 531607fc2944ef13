"""The interface between the estimators and an explainer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from sklearn.base import BaseEstimator

from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Solver


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What an attribution method needs from `fit`.

    Attributes
    ----------
    needs_reference_rows : bool
        Whether it needs rows that show how the columns vary, even if the background is tiny.
    credits_ignored_columns : bool
        Whether a column that the model ignores can get a value, through its dependence on others.
    needs_normal_columns : bool
        Whether it assumes normal columns. Only `fit` checks that, so earlier pickles still explain.
    visits_every_row : bool
        Whether its time is proportional to the background's size, which must therefore be small.
    uses_training_means : bool
        Whether it explains a linear output from the exact column means of the training set.
    has_output_units : bool
        Whether its values are in the output's units, so that the background's variance applies.
    """

    needs_reference_rows: bool = False
    credits_ignored_columns: bool = False
    needs_normal_columns: bool = False
    visits_every_row: bool = False
    uses_training_means: bool = False
    has_output_units: bool = True


class Explainer(BaseEstimator, ABC):
    """An attribution method's parameters, from which it prepares a solver for a game."""

    requirements = Requirements()

    @abstractmethod
    def prepare(self, game: Game) -> Solver:
        """Do the work that does not depend on the rows, or raise if the game is unsuitable."""
