"""LIME for tabular data."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from sklearn.utils import check_scalar

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Estimate, SingleOutputSolver
from sklearn_uxai.explainers._base import Explainer
from sklearn_uxai.explainers._lime_sampling import CenteredSamples, PerturbationSampler


class Lime(Explainer):
    """A weighted linear fit to the model around each row.

    Each feature of a sample is drawn independently from the background. A value is the
    change in output from matching the row on that feature: having the same category or
    quartile, or also being missing. ``base_values`` hold the fit's intercept, and the
    values need not sum to the prediction. This is ``explainer="lime"``.

    Parameters
    ----------
    n_samples : int, default=5000
        The number of samples, which all rows and members share.
    kernel_width : float, default=None
        A sample that does not match the row on j features has the weight
        ``exp(-j / (2 * kernel_width**2))``. By default ``0.75 * sqrt(n_features)``.
    alpha : float, default=1.0
        The ridge penalty.

    References
    ----------
    Ribeiro, Singh and Guestrin (2016). "Why Should I Trust You?": Explaining the
    Predictions of Any Classifier.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import Lime
    >>> X, y = load_iris(return_X_y=True)
    >>> fitted = ExplanationUncertainty(GaussianNB(), explainer=Lime(n_samples=1000)).fit(X, y)
    >>> fitted.explain(X[:2]).standard_error.shape
    (2, 4)
    """

    def __init__(
        self, *, n_samples: int = 5000, kernel_width: float | None = None, alpha: float = 1.0
    ) -> None:
        self.n_samples = n_samples
        self.kernel_width = kernel_width
        self.alpha = alpha

    def prepare(self, game: Game) -> "_LimeSolver":
        """Draw the samples, and compute the members' outputs for them."""
        check_scalar(self.n_samples, "n_samples", Integral, min_val=game.n_features + 2)
        check_scalar(self.alpha, "alpha", Real, min_val=0)
        if self.kernel_width is not None:
            check_scalar(
                self.kernel_width, "kernel_width", Real, min_val=0, include_boundaries="neither"
            )
        return _LimeSolver(PerturbationSampler(game, self.n_samples, self.kernel_width), self.alpha)


@dataclass(frozen=True)
class _LimeSolver(SingleOutputSolver):
    sampler: PerturbationSampler
    alpha: float
    batch_size = 512

    def solve_output(self, batch: Batch) -> Estimate:
        game = batch.game
        values = np.empty((game.n_members, len(batch), game.n_features))
        standard_error = np.empty(values.shape[1:])
        intercepts = np.empty(values.shape[:2])
        for i, row_samples in enumerate(
            self.sampler.generate_samples(batch, np.arange(len(batch)))
        ):
            centered = CenteredSamples.from_samples(row_samples)
            values[:, i], standard_error[i] = centered.fit_ridge(game.weights, self.alpha)
            intercepts[:, i] = centered.output_means - values[:, i] @ centered.feature_means
        return Estimate(
            values[:, :, None], standard_error[:, None], {"lime"}, intercepts[..., None]
        )
