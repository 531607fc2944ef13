"""The explainers that always sample."""

from collections.abc import Callable
from functools import partial

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Solver
from sklearn_uxai._shapley.planner import Purpose, plan_backends
from sklearn_uxai._shapley.samplers.base import Precision
from sklearn_uxai._shapley.samplers.copula_solver import CopulaSolver
from sklearn_uxai._shapley.samplers.iid import (
    IndependentSampler,
    IndependentSolver,
    PermutationSampler,
    RegressionSampler,
)
from sklearn_uxai._shapley.samplers.imputation import GaussianImputer, MarginalImputer
from sklearn_uxai._shapley.sparse_rows import create_solver
from sklearn_uxai.explainers._base import Explainer, Requirements

# A permutation's coalitions, and KernelSHAP's Gram matrix, grow with the square of this number.
_MAX_FEATURES = 2000


class ImputingExplainer(Explainer):
    """An explainer with a choice of imputation for absent features."""

    # The defaults serve `Shapley`, which has no control variate and whose older pickles lack both.
    conditional: str | None = None
    control_variate: bool = False

    @property
    def requirements(self) -> Requirements:  # type: ignore[override]
        """What the explainer needs from `fit`."""
        return Requirements(
            credits_ignored_columns=self.conditional is not None,
            needs_normal_columns=self.conditional == "gaussian",
        )

    def _create_imputing_solver(
        self,
        game: Game,
        sampler_factory: Callable[[Batch, MarginalImputer], IndependentSampler],
        precision: Precision,
    ) -> Solver:
        if self.conditional not in (None, "copula", "gaussian"):
            raise ValueError(
                "conditional must be None, 'copula' or 'gaussian', got "
                f"conditional={self.conditional!r}."
            )
        if game.n_features > _MAX_FEATURES:
            raise ValueError(
                f"explainer={self!r} supports at most {_MAX_FEATURES} features, got "
                f"{game.n_features}. Use explainer='shapley', or feature_groups."
            )
        if self.conditional == "copula":
            return CopulaSolver.from_game(game, sampler_factory, precision)
        imputer_type = GaussianImputer if self.conditional else MarginalImputer
        imputer = imputer_type(game, has_control_variate=bool(self.control_variate))
        return IndependentSolver(imputer, sampler_factory, precision)


class SamplingShapley(ImputingExplainer):
    """Shapley values estimated from permutations, with standard errors.

    By default each permutation is paired with its reverse, and both use the same background
    row. The values then sum to the prediction minus the base value, and an unused feature
    gets zero. All rows share the permutations. This is ``explainer="sampling"``.

    Parameters
    ----------
    tolerance : float, default=0.03
        A row's sample grows until the root mean square of its standard errors is at
        most this fraction of the root mean square of its values.
    max_permutations : int, default=6400
        The sample does not grow beyond this many permutations. The first round is always
        completed: at least 200, and by default two for each row of a fixed background. With
        ``background="auto"`` and eight or more members, they are divided among the members.
    paired : bool, default=True
        False gives plain sampling: no reversed permutations, and random background rows.
        Its values sum to the prediction minus the base value only on average.
    control_variate : bool, default=False
        Whether to use ControlSHAP, which corrects each estimate by the error that the
        same draws make on a Taylor expansion of the model. The correction preserves the sum
        of the values only on average. The default sampler is already exact for that
        expansion, so there it changes nothing. Nor does it with ``conditional="copula"``,
        which always has a correction of its own.
    conditional : {None, "copula", "gaussian"}, default=None
        As for :class:`Shapley`.

    References
    ----------
    Goldwasser and Hooker. Stabilizing Estimates of Shapley Values with Control Variates.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import SamplingShapley
    >>> X, y = load_iris(return_X_y=True)
    >>> explainer = SamplingShapley(tolerance=0.01)
    >>> fitted = ExplanationUncertainty(GaussianNB(), explainer=explainer).fit(X, y)
    >>> bool(fitted.explain(X[:1]).standard_error.max() < 0.01)
    True
    """

    def __init__(
        self,
        *,
        tolerance: float = 0.03,
        max_permutations: int = 6400,
        paired: bool = True,
        control_variate: bool = False,
        conditional: str | None = None,
    ) -> None:
        self.tolerance = tolerance
        self.max_permutations = max_permutations
        self.paired = paired
        self.control_variate = control_variate
        self.conditional = conditional

    def prepare(self, game: Game) -> Solver:
        """Choose the sampler, and the backend that evaluates each member's permutations."""
        precision = Precision.from_params(self.tolerance, self.max_permutations, "max_permutations")
        if not self.paired or self.conditional is not None:
            sampler_factory = partial(PermutationSampler, is_antithetic=bool(self.paired))
            return self._create_imputing_solver(game, sampler_factory, precision)
        create_plan = partial(plan_backends, purpose=Purpose.SAMPLED_VALUES, precision=precision)
        return create_solver(create_plan, game)


class KernelShap(ImputingExplainer):
    """Shapley values estimated by weighted least squares, with standard errors.

    Coalitions come in complementary pairs, and each pair has a random background row.
    No feature is ever dropped from the fit. This is ``explainer="kernel"``.

    Parameters
    ----------
    tolerance : float, default=0.03
        As for :class:`SamplingShapley`.
    max_coalitions : int, default=131_072
        The sample doubles, but not beyond this many coalitions. The first round is always
        completed: 2,048, or 16 for each feature if that is more.
    control_variate : bool, default=False
        Whether to use ControlSHAP, as for :class:`SamplingShapley`.
    conditional : {None, "copula", "gaussian"}, default=None
        As for :class:`Shapley`.

    References
    ----------
    Lundberg and Lee (2017). A Unified Approach to Interpreting Model Predictions.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import KernelShap
    >>> X, y = load_iris(return_X_y=True)
    >>> explainer = KernelShap(control_variate=True)
    >>> ExplanationUncertainty([GaussianNB()], explainer=explainer).fit(X, y).explain(X[:1]).method
    'kernel_controlled'
    """

    def __init__(
        self,
        *,
        tolerance: float = 0.03,
        max_coalitions: int = 131_072,
        control_variate: bool = False,
        conditional: str | None = None,
    ) -> None:
        self.tolerance = tolerance
        self.max_coalitions = max_coalitions
        self.control_variate = control_variate
        self.conditional = conditional

    def prepare(self, game: Game) -> Solver:
        """Create the imputer for absent features."""
        precision = Precision.from_params(
            self.tolerance, self.max_coalitions, "max_coalitions", cost_per_draw=2
        )
        return self._create_imputing_solver(game, RegressionSampler, precision)
