"""The components of the attributions' variance, and its dependence on ensemble parameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._plots.variance import VarianceCurveDisplay, VarianceSplitDisplay
from sklearn_uxai._results.base import Result, RowResult, per_row
from sklearn_uxai._runtime.extras import import_extra
from sklearn_uxai._typing import Floats, Indices


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VarianceSplit(RowResult):
    """The variance across members that are explained with independent random draws.

    Attributes
    ----------
    total : ndarray of shape (n_samples, n_features)
        The total variance. NaN for a single member.
    explainer : ndarray of shape (n_samples, n_features)
        The component due to sampling: the members' mean squared standard error.
    model : ndarray of shape (n_samples, n_features)
        The remainder, clipped at 0.
    index : pandas.Index or ndarray of shape (n_samples,)
        The input's index, or the row indices.
    feature_names : ndarray of shape (n_features,)
        The names of the columns and groups.
    method : str
        The methods that were used.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> X, y = load_diabetes(return_X_y=True)
    >>> split = ExplanationUncertainty(Ridge()).fit(X, y).split_variance(X[:2])
    >>> float(split.explainer.max())
    0.0
    """

    total: Floats = per_row()
    explainer: Floats = per_row()
    model: Floats = per_row()
    feature_names: NDArray[np.object_]
    method: str

    def __repr__(self) -> str:
        components = f"model={self.model.mean():.3g}, explainer={self.explainer.mean():.3g}"
        return f"VarianceSplit({len(self)} rows; on average {components})"

    def to_frame(self) -> Any:
        """Return a long-format table, with one record per row and feature.

        Returns
        -------
        pandas.DataFrame
            With the input's index.
        """
        columns = {name: getattr(self, name).ravel() for name in ("total", "model", "explainer")}
        return self._build_frame(
            len(self.feature_names), {"feature": np.tile(self.feature_names, len(self))} | columns
        )

    def plot(self, **options: Any) -> Any:
        """Draw both components for each feature, averaged over the rows.

        Parameters
        ----------
        **options : dict
            Passed to the display's ``from_result``, such as ``ax``.

        Returns
        -------
        VarianceSplitDisplay
            Holds ``ax_`` and ``figure_``.
        """
        return VarianceSplitDisplay.from_result(self, **options)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VarianceCurve(Result):
    """The variance across members, for each subsample size and ensemble size.

    Attributes
    ----------
    max_samples : ndarray of shape (n_subsample_sizes,)
        The subsample sizes.
    n_estimators : ndarray of shape (n_ensemble_sizes,)
        The ensemble sizes.
    feature_variance : ndarray of shape (n_subsample_sizes, n_ensemble_sizes, n_features)
        The variance of each feature's attribution, averaged over held-out rows.
    scores : ndarray of shape (n_subsample_sizes, n_ensemble_sizes)
        Each ensemble's score on the held-out rows.
    scoring : str
        The name of that score.
    feature_names : ndarray of shape (n_features,)
        The names of the columns and groups.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import variance_curve
    >>> X, y = load_diabetes(return_X_y=True)
    >>> variance_curve(Ridge(), X, y, n_estimators=[5, 10], max_samples=[0.2, 0.5, 0.8])
    VarianceCurve(3 subsample sizes x 2 ensemble sizes, scored by r2)
    """

    max_samples: Floats
    n_estimators: Indices
    feature_variance: Floats
    scores: Floats
    scoring: str
    feature_names: NDArray[np.object_]

    def __repr__(self) -> str:
        return (
            f"VarianceCurve({len(self.max_samples)} subsample sizes x "
            f"{len(self.n_estimators)} ensemble sizes, scored by {self.scoring})"
        )

    @property
    def variance(self) -> Floats:
        """The mean of ``feature_variance`` over features."""
        return self.feature_variance.mean(axis=2)

    def to_frame(self) -> Any:
        """Return a table with one record per ensemble.

        Returns
        -------
        pandas.DataFrame
            With its ``max_samples``, ``n_estimators``, variance and score.
        """
        subsample_sizes, ensemble_sizes = np.meshgrid(
            self.max_samples, self.n_estimators, indexing="ij"
        )
        columns = {
            "max_samples": subsample_sizes,
            "n_estimators": ensemble_sizes,
            "variance": self.variance,
            "score": self.scores,
        }
        return import_extra("pandas", "plot").DataFrame(
            {name: array.ravel() for name, array in columns.items()}
        )

    def plot(self, kind: str = "n_estimators", **options: Any) -> Any:
        """Draw the curve as lines or as a heat map.

        Parameters
        ----------
        kind : {"n_estimators", "max_samples", "heatmap"}, default="n_estimators"
            The parameter on the x-axis, or a heat map of both.
        **options : dict
            Passed to the display's ``from_result``, such as ``ax``.

        Returns
        -------
        VarianceCurveDisplay
            Holds ``ax_`` and ``figure_``.
        """
        return VarianceCurveDisplay.from_result(self, kind=kind, **options)
