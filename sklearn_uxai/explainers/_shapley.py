"""The explainers that give exact Shapley values where they can."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import cast

from sklearn.utils import check_scalar

from sklearn_uxai._compiled.links import IDENTITY, LOGISTIC
from sklearn_uxai._game.game import ExtractionFailure, Game
from sklearn_uxai._game.solver import Solver
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._shapley.backends.base import Backend
from sklearn_uxai._shapley.backends.tree import RescaledTreeBackend, TreeBackend
from sklearn_uxai._shapley.background_sampling import count_visited_rows, subsample_background
from sklearn_uxai._shapley.plan import Plan
from sklearn_uxai._shapley.planner import Purpose, plan_backends
from sklearn_uxai._shapley.samplers.base import Precision
from sklearn_uxai._shapley.samplers.iid import PermutationSampler
from sklearn_uxai._shapley.sparse_rows import create_solver
from sklearn_uxai.explainers._base import Explainer, Requirements
from sklearn_uxai.explainers._sampling import ImputingExplainer

# An enumeration holds the values of all coalitions of a pair, which at 2**22 take 32 MB.
_MAX_ENUMERATED_FEATURES = 22
# The relative error for tolerance="auto". benchmarks/speed.py checks the error and the time.
_FIXED_BACKGROUND_TOLERANCE = 0.03
# Higher, because this error includes that of sampling the training set.
# benchmarks/background.py checks the error and the coverage.
_SAMPLED_BACKGROUND_TOLERANCE = 0.05


class Shapley(ImputingExplainer):
    """Shapley values by the cheapest method: exact where that is cheap, else sampled.

    The method is chosen for each member from the fitted model and the background. A row
    that differs from the background in few features is always enumerated. This is
    ``explainer="shapley"``.

    Parameters
    ----------
    tolerance : float or "auto", default="auto"
        Where values are sampled, as for :class:`SamplingShapley`. "auto" is 0.03 for a
        fixed background, and 0.05 where the standard error includes the error from
        sampling the training set.
    max_permutations : int, default=6400
        Where values are sampled, as for :class:`SamplingShapley`.
    conditional : {None, "copula", "gaussian"}, default=None
        By default, absent features take a background row's values. The other options give a
        different quantity, which is always sampled: absent features are drawn given the
        present ones, so a feature gets credit for what it reveals about others, even if the
        model ignores it. "copula" keeps each column's distribution, with its categories and
        missing values, and its standard error includes that of fitting the background.
        "gaussian" draws from a normal fit, and raises if a column is clearly not normal.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import Shapley
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LogisticRegression(max_iter=500)
    >>> ExplanationUncertainty(model, explainer=Shapley()).fit(X, y).explain(X).method
    'linear_exact'
    """

    def __init__(
        self,
        *,
        tolerance: float | str = "auto",
        max_permutations: int = 6400,
        conditional: str | None = None,
    ) -> None:
        self.tolerance = tolerance
        self.max_permutations = max_permutations
        self.conditional = conditional

    @property
    def requirements(self) -> Requirements:  # type: ignore[override]
        """What the explainer needs from `fit`."""
        return replace(super().requirements, uses_training_means=self.conditional is None)

    def prepare(self, game: Game) -> Solver:
        """Choose each member's backend, and whether it is sampled."""
        if self.tolerance != "auto":
            tolerance = cast(float, self.tolerance)
        elif game.background.is_subsampled:
            tolerance = _SAMPLED_BACKGROUND_TOLERANCE
        else:
            tolerance = _FIXED_BACKGROUND_TOLERANCE
        precision = Precision.from_params(tolerance, self.max_permutations, "max_permutations")
        if self.conditional is not None:
            sampler_factory = partial(PermutationSampler, is_antithetic=True)
            return self._create_imputing_solver(game, sampler_factory, precision)
        return create_solver(
            partial(plan_backends, purpose=Purpose.VALUES, precision=precision), game
        )


class ExactShapley(Explainer):
    """Exact Shapley values, or an early error that states their cost.

    Trees and linear models with no link are exact for any number of features. Other
    outputs need every coalition, of at most 22 features. With ``background="auto"`` the
    values are exact for a sample of the training set. This is ``explainer="exact"``.

    Parameters
    ----------
    max_evaluations : int, default=40_000_000
        The maximum number of predictions for one row and one member. Coalitions of
        boosted trees and linear models are evaluated without predicting, and each counts
        as a hundredth of a prediction.
    max_total_evaluations : int, default=10**10
        The limit on the expected number of predictions in one call, over all rows and
        members.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import ExactShapley
    >>> X, y = load_iris(return_X_y=True)
    >>> fitted = ExplanationUncertainty(GaussianNB(), explainer=ExactShapley()).fit(X, y)
    >>> float(fitted.explain(X[:1]).standard_error.max())
    0.0
    """

    requirements = Requirements(uses_training_means=True)

    def __init__(
        self, *, max_evaluations: int = 40_000_000, max_total_evaluations: int = 10**10
    ) -> None:
        self.max_evaluations = max_evaluations
        self.max_total_evaluations = max_total_evaluations

    def prepare(self, game: Game) -> Solver:
        """Choose each member's backend, or raise if one is too costly."""
        check_scalar(self.max_evaluations, "max_evaluations", Real, min_val=1)
        check_scalar(self.max_total_evaluations, "max_total_evaluations", Real, min_val=1)
        plan = plan_backends(game, Purpose.EXACT_VALUES)
        for backend in plan.backends:
            if not backend.has_closed_form:
                self._check_enumeration_cost(backend)
        return subsample_background(replace(plan, max_total_cost=self.max_total_evaluations), game)

    def _check_enumeration_cost(self, backend: Backend) -> None:
        n_features = len(backend.features)
        n_background = count_visited_rows(backend)
        max_coalitions = self.max_evaluations * backend.coalitions_per_prediction
        is_affordable = (
            n_features <= _MAX_ENUMERATED_FEATURES
            and n_background * 2**n_features <= max_coalitions
        )
        if not is_affordable:
            raise ValueError(
                f"Exact values need 2**{n_features} coalitions for each of {n_background} "
                "background rows, for every row and member. The limits are "
                f"{_MAX_ENUMERATED_FEATURES} features and, with "
                f"max_evaluations={self.max_evaluations:,}, {max_coalitions:,} coalitions in "
                "total. Use explainer='shapley', a smaller background, or feature_groups."
            )


def select_shapley_explainer(explainer: Explainer) -> Explainer:
    """Return `explainer` if it can solve any game, and otherwise the default one."""
    if isinstance(explainer, ImputingExplainer) and explainer.conditional is not None:
        raise ValueError(
            "Losses and interactions are explained with interventional Shapley values only, but "
            f"the explainer has conditional={explainer.conditional!r}, whose values are a "
            "different quantity. Fit another estimator with conditional=None for this call."
        )
    return explainer if isinstance(explainer, Shapley | ExactShapley) else Shapley()


class TreeShap(Explainer):
    """The values of shap's interventional ``TreeExplainer``.

    For forests, regressors and ``output="raw"`` these are exact Shapley values. For a
    boosted model's probability they are not: the values of the margin are rescaled, for
    each background row, so that they sum to the change in probability. This is
    ``explainer="tree"``.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.ensemble import GradientBoostingClassifier
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import TreeShap
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = GradientBoostingClassifier(n_estimators=5)
    >>> ExplanationUncertainty(model, explainer=TreeShap()).fit(X, y).explain(X).method
    'tree_rescaled'
    """

    def prepare(self, game: Game) -> Solver:
        """Create a backend for each member's trees, or raise if it has none."""
        backends = [_create_tree_backend(game, i) for i in range(game.n_members)]
        return subsample_background(Plan(exact_backends=backends, sampled_backends=[]), game)


def _create_tree_backend(game: Game, member_index: int) -> Backend:
    prepared = game.prepared_members[member_index]
    extraction = prepared.extraction
    model_name = type(prepared.member.model).__name__
    if remaining_steps := prepared.encoding.remaining_steps:
        reason = f"the Pipeline's {type(remaining_steps[0]).__name__} step may combine columns"
    elif isinstance(extraction, ExtractionFailure):
        reason = extraction.reason
    elif not isinstance(extraction.representation, TreeModel):
        reason = f"{model_name} has no trees"
    elif extraction.link in (IDENTITY, LOGISTIC):
        backend_type = TreeBackend if extraction.link == IDENTITY else RescaledTreeBackend
        return backend_type(game, member_index, cast(ExtractedModel[TreeModel], extraction))
    else:
        raise ValueError(
            f"explainer='tree' cannot rescale the output of {model_name}: TreeSHAP has no "
            "rescaling for multiclass probabilities, a log link or a curve. Use output='raw', or "
            "explainer='shapley'."
        )
    raise ValueError(f"explainer='tree' cannot be used: {reason}. Use explainer='shapley'.")
