"""Applies an explainer for a single model to every member."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.member import Member
from sklearn_uxai._game.solver import Estimate, SingleOutputSolver, compute_standard_error
from sklearn_uxai._models.extraction import split_targets
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._runtime.randomness import seed_global_generators
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats, Indices
from sklearn_uxai.explainers._base import Explainer, Requirements

# Repeats of a random explainer give its standard error. There are few, because each is a full call
# for every row and member. tests/explainers/test_bridges.py checks that the error is reported.
_N_REPEATS = 4
# A random explainer is called for each row, so a batch has little overhead to repay.
_RANDOM_BATCH_SIZE = 16
# A deterministic one is called for a whole batch.
_DETERMINISTIC_BATCH_SIZE = 512

# Takes encoded rows and a class index. Returns attributions, or a pair of those and base values.
AttributionFunction = Callable[[Any, int], Any]


@dataclass(frozen=True, eq=False)
class MemberView:
    """One member, as it is passed to a user-defined explainer.

    Such an explainer has a method ``bind(member)``, which returns a function of
    ``(X, target)``. That function returns attributions of the shape of ``X``, or a pair
    of those and base values. ``X`` has passed the leading column-wise steps of the
    member's Pipeline; attributions are then summed onto the original features. Randomness
    should come from the global generators of NumPy or torch, which are seeded and restored.

    Attributes
    ----------
    model : estimator
        The member, without the steps that have already encoded ``X``.
    background : array, sparse matrix or data frame
        The background, encoded as ``X`` is.
    raw : bool
        Whether ``output="raw"`` was requested.
    n_outputs : int
        The number of classes, or 1 for a regressor.
    row_shape : tuple of int
        For rows of several axes, such as images, the shape to which the first step of ``model``
        restores each flat row. Otherwise empty.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> class Occlusion:
    ...     def bind(self, member):
    ...         def attribute(X, target):
    ...             mean = member.background.mean(axis=0)
    ...             masks = np.eye(X.shape[1], dtype=bool)
    ...             occluded = [member.predict(np.where(m, mean, X), target) for m in masks]
    ...             return (member.predict(X, target) - occluded).T
    ...         return attribute
    >>> X, y = load_iris(return_X_y=True)
    >>> explainer = ExplanationUncertainty(GaussianNB(), explainer=Occlusion()).fit(X, y)
    >>> explainer.explain(X[:3]).member_values.shape
    (30, 3, 4)
    """

    model: Any
    background: Any
    raw: bool
    n_outputs: int
    _member: Member = field(repr=False)  # with only the steps that `X` has yet to pass
    row_shape: tuple[int, ...] = ()

    def predict(self, X: Any, target: int) -> Floats:
        """Return the output that is being explained.

        Parameters
        ----------
        X : array, sparse matrix or data frame
            Rows that are encoded as ``background`` is.
        target : int
            The index of a class in the model's ``classes_``; 0 for a regressor.

        Returns
        -------
        ndarray of shape (n_samples,)
            The output.
        """
        class_index = np.argsort(self._member.class_columns)[target]
        return np.asarray(self._member.predict_rows(X, self.raw)[:, class_index], np.float64)


@runtime_checkable
class SupportsBind(Protocol):
    """The interface of a user-defined explainer."""

    def bind(self, member: MemberView) -> AttributionFunction:
        """Return the function that explains one member."""


class MemberwiseExplainer(Explainer):
    """An explainer that is written for a single model, and applied to each member."""

    requirements = Requirements(
        needs_reference_rows=True, visits_every_row=True, has_output_units=False
    )
    _method_name: str
    # Whether quality metrics use the background's mean, instead of its rows.
    _has_mean_baseline = False

    @abstractmethod
    def bind(self, member: MemberView) -> AttributionFunction:
        """Return the function that explains one member."""

    def prepare(self, game: Game) -> "_MemberwiseSolver":
        """Bind every member."""
        baseline_game = game.with_mean_background() if self._has_mean_baseline else game
        return _MemberwiseSolver(self.bind, self._method_name, game, baseline_game)


class UserExplainerAdapter(MemberwiseExplainer):
    """Adapts a user-defined explainer to the interface of the built-in ones."""

    def __init__(self, explainer: SupportsBind) -> None:
        self.explainer = explainer
        self._method_name = type(explainer).__name__

    def bind(self, member: MemberView) -> AttributionFunction:
        return self.explainer.bind(member)


def _create_member_view(game: Game, member_index: int) -> MemberView:
    encoding = game.encodings[member_index]
    member = replace(game.members[member_index], steps=encoding.remaining_steps)
    model = member.model
    if member.steps:
        model = Pipeline([(f"step{i}", step) for i, step in enumerate(member.estimators)])
    return MemberView(
        model=model,
        background=encoding.background.take(game.background.take_unweighted_indices()).native,
        raw=game.output.is_raw,
        n_outputs=len(member.class_columns),
        _member=member,
        row_shape=encoding.reshaped_row_shape,
    )


class _MemberwiseSolver(SingleOutputSolver):
    """Calls each member's function. A random one is repeated, and called row by row."""

    def __init__(
        self,
        bind_member: Callable[[MemberView], AttributionFunction],
        method_name: str,
        game: Game,
        baseline_game: Game,
    ) -> None:
        self._method_name = method_name
        self._baseline_game = baseline_game
        self._functions: list[AttributionFunction] = []
        for member_index in range(game.n_members):
            with seed_global_generators(game.seed):
                self._functions.append(bind_member(_create_member_view(game, member_index)))
        self._is_random = self._depends_on_seed(game)
        self.batch_size = _RANDOM_BATCH_SIZE if self._is_random else _DETERMINISTIC_BATCH_SIZE

    def _depends_on_seed(self, game: Game) -> bool:
        """Return whether two seeds give the first member different values, beyond rounding."""
        rows = game.encodings[0].encode_rows(game.reference_rows.take(slice(-2, None)))
        target_index = game.output.target_index or 0
        values, _ = self._explain_member(game, 0, rows, target_index, repeat_index=0)
        repeated_values, _ = self._explain_member(game, 0, rows, target_index, repeat_index=1)
        return not np.allclose(values, repeated_values, rtol=1e-9, atol=1e-12)

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        return batch.with_game(self._baseline_game).create_value_function(member_index)

    def solve_output(self, batch: Batch) -> Estimate:
        game = batch.game
        n_repeats = _N_REPEATS if self._is_random else 1
        values = np.empty((n_repeats, *batch.outputs.shape, game.n_features))
        base_values = np.tile(batch.base_values, (n_repeats, 1, 1, 1))
        calls: list[tuple[int, Indices | slice]]
        if self._is_random:
            calls = [(target, slice(i, i + 1)) for i, (target,) in enumerate(batch.targets)]
        else:
            calls = [(target, indices) for target, indices, _ in split_targets(batch.targets)]
        for member_index, encoding in enumerate(game.encodings):
            encoded = batch.inputs.get_encoded_table(encoding)
            for (target_index, row_indices), repeat_index in product(calls, range(n_repeats)):
                call_values, call_base_values = self._explain_member(
                    game, member_index, encoded.take(row_indices), target_index, repeat_index
                )
                values[repeat_index, member_index, row_indices, 0] = call_values
                if call_base_values is not None:
                    base_values[repeat_index, member_index, row_indices, 0] = call_base_values
        standard_error = compute_standard_error(np.tensordot(game.weights, values, (0, 1)))
        methods = {self._method_name}
        return Estimate(values.mean(axis=0), standard_error, methods, base_values.mean(axis=0))

    def _explain_member(
        self, game: Game, member_index: int, rows: Table, target_index: int, repeat_index: int
    ) -> tuple[Floats, ArrayLike | None]:
        """Return (row, feature) values, and the base values if the function returns any."""
        raise_if_interrupted()
        class_column = int(game.members[member_index].class_columns[target_index])
        with seed_global_generators(game.seed + repeat_index):
            result = self._functions[member_index](rows.native, class_column)
        values, base_values = result if isinstance(result, tuple) else (result, None)
        values = np.asarray(values, np.float64)
        if values.shape != rows.shape:
            raise ValueError(
                f"The explainer {self._method_name} must return attributions with the shape of X, "
                f"{rows.shape}, got shape {values.shape}."
            )
        if not np.isfinite(values).all():
            raise ValueError(
                f"The explainer {self._method_name} must return finite attributions, got NaN or "
                f"infinity in {np.count_nonzero(~np.isfinite(values))} of {values.size} entries."
            )
        return game.encodings[member_index].sum_by_feature(values, game.n_features), base_values
