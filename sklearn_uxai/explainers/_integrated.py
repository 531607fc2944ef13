"""Integrated Gradients, and SmoothGrad as a noise tunnel over it."""

from dataclasses import replace
from numbers import Integral, Real

import numpy as np
from scipy.special import roots_legendre
from sklearn.utils import check_scalar, gen_batches

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Estimate, SingleOutputSolver, compute_standard_error
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._tables.points import as_points
from sklearn_uxai._typing import Floats, Indices
from sklearn_uxai.explainers._base import Explainer, Requirements
from sklearn_uxai.explainers._gradients.members import MemberGradients

# Short calls stay in cache, and let Python handle a KeyboardInterrupt.
_POINTS_PER_CALL = 2**15
# One path through an extracted model is so fast that only many rows repay a batch's overhead.
_SINGLE_PATH_BATCH_SIZE = 4096
# Rows are slower with a path from every background row, or without an extracted model.
_DEFAULT_BATCH_SIZE = 256
# SmoothGrad integrates several paths for each row, so its batches are smaller by this factor.
_SMOOTHGRAD_BATCH_DIVISOR = 4


class _PathExplainer(Explainer):
    """An explainer that integrates gradients along a path from a baseline."""

    baseline: str

    @property
    def requirements(self) -> Requirements:  # type: ignore[override]
        """What the explainer needs from `fit`."""
        return Requirements(visits_every_row=self.baseline == "background")


class IntegratedGradients(_PathExplainer):
    """The gradient of the explained output, integrated from a baseline to the row.

    It works for skorch networks, scikit-learn's MLPs and linear models. The path runs
    through the encoded columns of a Pipeline, and each original column gets the sum over
    its encoded ones. This is ``explainer="integrated_gradients"``.

    Parameters
    ----------
    n_steps : int, default=50
        The number of Gauss-Legendre nodes. The values sum to the prediction minus the base
        value up to the quadrature error, which ``evaluate`` reports.
    baseline : {"mean", "background"}, default="mean"
        Whether the path starts at the mean of the encoded background, or the results
        from every background row are averaged.

    References
    ----------
    Sundararajan, Taly and Yan (2017). Axiomatic Attribution for Deep Networks.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import IntegratedGradients
    >>> X, y = load_iris(return_X_y=True)
    >>> model, explainer = LogisticRegression(max_iter=500), IntegratedGradients(n_steps=20)
    >>> ExplanationUncertainty(model, explainer=explainer).fit(X, y).explain(X).method
    'dense_integrated_gradients'
    """

    def __init__(self, *, n_steps: int = 50, baseline: str = "mean") -> None:
        self.n_steps = n_steps
        self.baseline = baseline

    def prepare(self, game: Game) -> "_PathSolver":
        """Prepare each member's gradients, or raise if it has none."""
        return _PathSolver(game, "integrated_gradients", self.n_steps, self.baseline)


class SmoothGrad(_PathExplainer):
    """Integrated Gradients, averaged over noisy copies of the row.

    The copies come in antithetic pairs, which all rows and members share. The values sum
    to the mean prediction over the copies, minus the base value. This is
    ``explainer="smoothgrad"``.

    Parameters
    ----------
    n_samples : int, default=20
        The number of copies: an even number, at least 4.
    noise : float, default=0.1
        The noise's standard deviation in each encoded column, as a fraction of that
        column's standard deviation in the background, or in the training rows if the
        background has fewer than ten rows.
    n_steps : int, default=50
        As for :class:`IntegratedGradients`.
    baseline : {"mean", "background"}, default="mean"
        As for :class:`IntegratedGradients`.

    References
    ----------
    Smilkov, Thorat, Kim, Viégas and Wattenberg (2017). SmoothGrad: removing noise by
    adding noise.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import SmoothGrad
    >>> X, y = load_iris(return_X_y=True)
    >>> model, explainer = LogisticRegression(max_iter=500), SmoothGrad(noise=0.2)
    >>> result = ExplanationUncertainty(model, explainer=explainer).fit(X, y).explain(X[:2])
    >>> bool(result.standard_error.all())
    True
    """

    def __init__(
        self, *, n_samples: int = 20, noise: float = 0.1, n_steps: int = 50, baseline: str = "mean"
    ) -> None:
        self.n_samples = n_samples
        self.noise = noise
        self.n_steps = n_steps
        self.baseline = baseline

    @property
    def requirements(self) -> Requirements:  # type: ignore[override]
        """What the explainer needs from `fit`."""
        return replace(super().requirements, needs_reference_rows=True)

    def prepare(self, game: Game) -> "_PathSolver":
        """Prepare each member's gradients, or raise if it has none, and draw the noise."""
        check_scalar(self.n_samples, "n_samples", Integral, min_val=4)
        check_scalar(self.noise, "noise", Real, min_val=0)
        if self.n_samples % 2:
            raise ValueError(f"n_samples must be even, got n_samples={self.n_samples}.")
        solver = _PathSolver(game, "smoothgrad", self.n_steps, self.baseline)
        for member_index, encoding in enumerate(game.encodings):
            column_std = as_points(encoding.encode_rows(game.reference_rows)).std(axis=0)
            rng = np.random.default_rng(game.seed)
            normal_draws = rng.standard_normal((len(column_std), self.n_samples // 2))
            shifts = self.noise * column_std * normal_draws.T
            solver.shifts[member_index] = np.stack([shifts, -shifts], axis=1)
        solver.batch_size //= _SMOOTHGRAD_BATCH_DIVISOR
        return solver


class _PathSolver(SingleOutputSolver):
    """Integrates from each baseline to each shifted copy of the rows."""

    def __init__(self, game: Game, method_name: str, n_steps: int, baseline: str) -> None:
        check_scalar(n_steps, "n_steps", Integral, min_val=1)
        if baseline not in ("mean", "background"):
            raise ValueError(f"baseline must be 'mean' or 'background', got baseline={baseline!r}.")
        nodes, node_weights = roots_legendre(n_steps)
        # Map the quadrature rule from (-1, 1) to (0, 1).
        self._nodes = (nodes + 1) / 2
        self._node_weights = node_weights / 2
        self._method_name = method_name
        self._member_gradients = [MemberGradients(game, i) for i in range(game.n_members)]
        self._baseline_game = game.with_mean_background() if baseline == "mean" else game
        encoding_pairs = zip(game.encodings, self._baseline_game.encodings, strict=True)
        self._baseline_points = {
            encoding: as_points(baseline_encoding.background)
            for encoding, baseline_encoding in encoding_pairs
        }
        # For each member: (replicate, copy in the replicate, column).
        self.shifts = [np.zeros((1, 1, 1))] * game.n_members
        is_fast = baseline == "mean" and all(game.extracted_models)
        self.batch_size = _SINGLE_PATH_BATCH_SIZE if is_fast else _DEFAULT_BATCH_SIZE

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        return batch.with_game(self._baseline_game).create_value_function(member_index)

    def solve_output(self, batch: Batch) -> Estimate:
        game = batch.game
        n_replicates = len(self.shifts[0])
        values = np.zeros((*batch.outputs.shape, game.n_features))
        replicates = np.zeros((n_replicates, *values.shape[1:]))
        for member_index, gradients in enumerate(self._member_gradients):
            encoding = gradients.encoding
            points = as_points(batch.inputs.get_encoded_table(encoding))
            targets = batch.get_extracted_targets(member_index)[:, 0]
            for replicate, shifts in zip(replicates, self.shifts[member_index], strict=True):
                column_values = self._integrate_paths(gradients, points, shifts, targets)
                feature_values = encoding.sum_by_feature(column_values, game.n_features)[:, None]
                values[member_index] += feature_values / n_replicates
                replicate[:] += game.weights[member_index] * feature_values
        methods = {f"{x.source.name}_{self._method_name}" for x in self._member_gradients}
        base_values = self._baseline_game.base_values[:, batch.targets]
        return Estimate(values, compute_standard_error(replicates), methods, base_values)

    def _integrate_paths(
        self, gradients: MemberGradients, points: Floats, shifts: Floats, targets: Indices
    ) -> Floats:
        """Return the mean attribution over baselines and shifts, by encoded column."""
        baselines = self._baseline_points[gradients.encoding]
        baseline_weights = self._baseline_game.background.weights
        sums = np.zeros_like(points)
        rows_per_call = max(1, _POINTS_PER_CALL // len(self._nodes))
        for row_slice in gen_batches(len(points), rows_per_call):
            for shift in shifts:
                end_points = points[row_slice] + shift
                for baseline, weight in zip(baselines, baseline_weights, strict=True):
                    raise_if_interrupted()
                    mean_gradients = gradients.integrate_gradients(
                        baseline, end_points, self._nodes, self._node_weights, targets[row_slice]
                    )
                    sums[row_slice] += weight * (end_points - baseline) * mean_gradients
        return sums / len(shifts)
