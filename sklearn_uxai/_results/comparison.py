"""The difference between two models' attributions, tested against retraining variation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit
from sklearn.utils import check_scalar

from sklearn_uxai._plots.comparison import ComparisonDisplay
from sklearn_uxai._results.base import RowResult, per_row
from sklearn_uxai._runtime.extras import import_extra
from sklearn_uxai._statistics.cohorts import adjust_pvalues_holm
from sklearn_uxai._statistics.comparison import (
    FeatureTest,
    combine_variations,
    compare_feature_distances,
    compute_entry_pvalues,
    mark_changed_top_features,
)
from sklearn_uxai._statistics.intervals import compute_upper_quantile
from sklearn_uxai._summaries.comparison import (
    check_comparable,
    estimate_variations,
    expand_features,
)
from sklearn_uxai._summaries.subgroups import create_row_sample, has_multiple_classes
from sklearn_uxai._typing import Floats, Indices, Mask

if TYPE_CHECKING:
    from sklearn_uxai._results.attributions import Attributions


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(RowResult):
    """Whether two models' attributions differ by more than retraining alone would make them.

    What is random is the two training sets. The rows are fixed, so the claims about features are
    for these rows. ``result[rows]`` selects rows by integer index, and summarizes those alone.

    Attributes
    ----------
    values, other_values : ndarray of shape (n_samples, n_features)
        The two models' attributions. A feature that a model lacks is zero.
    difference_std : ndarray of shape (n_samples, n_features)
        The standard deviation of their difference, if one procedure had trained both models on
        independent samples. It includes ``standard_error``.
    standard_error : ndarray of shape (n_samples, n_features)
        The part that is due to the explainers. Zero where both values are exact.
    degrees_of_freedom : ndarray of shape (n_samples,)
        Those of ``difference_std``.
    member_deviations : ndarray of shape (n_members, n_samples, n_features)
        The retrained models' scaled deviations, which show how the rows' errors are correlated.
    top_features_changed : ndarray of bool, shape (n_samples,)
        Whether the ordered ``k`` largest features differ. This is no test: retraining alone often
        changes them.
    predictions, other_predictions : ndarray of shape (n_samples,)
        The two models' outputs.
    sample_weight : ndarray of shape (n_samples,)
        The rows' weights in the summary by feature.
    target : ndarray of shape (n_samples,)
        The class explained for each row. None for a regressor.
    index : pandas.Index or ndarray of shape (n_samples,)
        The input's index, or the row indices.
    feature_names : ndarray of shape (n_features,)
        The features of either model.
    output : str
        The explained output.
    alpha : float
        The error rate of ``significant`` for each row, and of ``changed`` over all features.
    k : int
        The number of features that ``top_features_changed`` compares.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> def explain(X):
    ...     explainer = ExplanationUncertainty(LinearRegression(), random_state=0)
    ...     return explainer.fit(X, y).explain(X[:50])
    >>> X = X[["age", "bmi", "bp", "s5"]]
    >>> comparison = explain(X.drop(columns="bmi")).compare(explain(X))
    >>> comparison.feature_names[comparison.changed].tolist()
    ['bmi']
    """

    values: Floats = per_row()
    other_values: Floats = per_row()
    difference_std: Floats = per_row()
    standard_error: Floats = per_row()
    degrees_of_freedom: Floats = per_row()
    member_deviations: NDArray[np.float32] = per_row(axis=1)
    top_features_changed: Mask = per_row()
    predictions: Floats = per_row()
    other_predictions: Floats = per_row()
    sample_weight: Floats = per_row()
    target: NDArray[Any] = per_row()
    feature_names: NDArray[np.object_]
    output: str
    alpha: float
    k: int

    def __repr__(self) -> str:
        return (
            f"Comparison({len(self)} rows x {len(self.feature_names)} features, "
            f"{self.significant.sum()} rows differ beyond retraining, output={self.output!r}, "
            f"alpha={self.alpha})"
        )

    @property
    def differences(self) -> Floats:
        """``values - other_values``, of shape (n_samples, n_features)."""
        return self.values - self.other_values

    @cached_property
    def significant_differences(self) -> Mask:
        """Which ``differences`` exceed retraining variation, with ``alpha`` held in each row."""
        pvalues = compute_entry_pvalues(
            self.differences, self.difference_std, self.degrees_of_freedom
        )
        return pvalues <= self.alpha

    @property
    def significant(self) -> Mask:
        """Whether any of each row's differences exceeds retraining variation."""
        return np.asarray(self.significant_differences.any(axis=1))

    @cached_property
    def _feature_test(self) -> FeatureTest:
        if not self.sample_weight.any():
            raise ValueError("A summary by feature needs a row whose sample_weight is above 0.")
        return compare_feature_distances(
            self.differences,
            np.square(self.difference_std),
            np.square(self.standard_error),
            self.member_deviations,
            self.degrees_of_freedom,
            self.sample_weight / self.sample_weight.sum(),
        )

    @property
    def distances(self) -> Floats:
        """Each feature's root mean square difference over the rows."""
        return self._feature_test.distances

    @property
    def expected_distances(self) -> Floats:
        """The ``distances`` that retraining alone would typically give."""
        return self._feature_test.expected_distances

    @property
    def pvalues(self) -> Floats:
        """Each feature's p-value for "only retraining differs", with Holm's correction."""
        return adjust_pvalues_holm(self._feature_test.pvalues)

    @property
    def changed(self) -> Mask:
        """Whether each feature's distance exceeds retraining variation, at ``alpha`` over all."""
        return self.pvalues <= self.alpha

    @property
    def feature_order(self) -> Indices:
        """The changed features first, each group by how far its distance exceeds the expected."""
        excess = np.square(self.distances) - np.square(self.expected_distances)
        return np.lexsort((-excess, ~self.changed))

    def confidence_interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return an interval for each difference between the two training procedures.

        Parameters
        ----------
        level : float, default=0.95
            The probability that any one interval covers the mean difference over new training sets.

        Returns
        -------
        low, high : ndarray of shape (n_samples, n_features)
            The bounds of the intervals.
        """
        quantiles = stdtrit(self.degrees_of_freedom, compute_upper_quantile(level))
        half_widths = quantiles[:, None] * self.difference_std
        return self.differences - half_widths, self.differences + half_widths

    def summarize_features(self) -> Any:
        """Return a table with one record for each feature, the most changed first.

        Returns
        -------
        pandas.DataFrame
            ``distance``, ``expected_distance``, ``pvalue`` and ``changed``, with the mean
            difference, and the fraction of the rows in which the feature's is significant.
            The mean difference is NaN if the rows explain different classes, whose signs differ.
        """
        pandas = import_extra("pandas", "plot")
        mean_differences = np.average(self.differences, 0, self.sample_weight)
        columns = {
            "distance": self.distances,
            "expected_distance": self.expected_distances,
            "mean_difference": np.nan if has_multiple_classes(self) else mean_differences,
            "significant_fraction": np.average(self.significant_differences, 0, self.sample_weight),
            "pvalue": self.pvalues,
            "changed": self.changed,
        }
        index = pandas.Index(self.feature_names, name="feature")
        return pandas.DataFrame(columns, index).iloc[self.feature_order]

    def _build_preview_frame(self) -> Any:
        return self.summarize_features()

    def to_frame(self) -> Any:
        """Return a table with one record for each row and feature.

        Returns
        -------
        pandas.DataFrame
            With the input's index. ``low`` and ``high`` are the difference's 95% interval, over
            new training sets. ``significant`` is for the record's own feature.
        """
        low, high = self.confidence_interval()
        n_features = len(self.feature_names)
        return self._build_frame(
            n_features,
            {
                "feature": np.tile(self.feature_names, len(self)),
                "value": self.values.ravel(),
                "other_value": self.other_values.ravel(),
                "difference": self.differences.ravel(),
                "low": low.ravel(),
                "high": high.ravel(),
                "significant": self.significant_differences.ravel(),
                "top_features_changed": self.top_features_changed.repeat(n_features),
                "over": "data",
            },
        )

    def plot(self, row: int | None = None, **options: Any) -> ComparisonDisplay:
        """Draw how much each feature changed, or one row's attributions in both models.

        Parameters
        ----------
        row : int, default=None
            The index of the row to draw.
        **options : dict
            Passed to :meth:`ComparisonDisplay.from_result`.

        Returns
        -------
        ComparisonDisplay
            Holds ``ax_`` and ``figure_``.
        """
        return ComparisonDisplay.from_result(self, row=row, **options)


def build_comparison(
    result: Attributions, other: Attributions, alpha: float, k: int, sample_weight: Any
) -> Comparison:
    """Validate the arguments of `Attributions.compare`, and return its result."""
    check_scalar(alpha, "alpha", Real, min_val=0, max_val=1, include_boundaries="neither")
    check_scalar(k, "k", Integral, min_val=1)
    check_comparable(result, other)
    names = list(dict.fromkeys([*result.feature_names, *other.feature_names]))
    variations = estimate_variations(result, other, names)
    values, other_values = (expand_features(x.values, x, names) for x in (result, other))
    explainer_variance = np.add(
        *(expand_features(np.square(x.standard_error), x, names) for x in (result, other))
    )
    variance, degrees_of_freedom = combine_variations(variations, explainer_variance, values)
    row_sample = create_row_sample(result.index, None, sample_weight, result.retraining)
    return Comparison(
        index=result.index,
        values=values,
        other_values=other_values,
        difference_std=np.sqrt(variance),
        standard_error=np.sqrt(explainer_variance),
        degrees_of_freedom=degrees_of_freedom,
        member_deviations=np.concatenate([x.deviations for x in variations]),
        top_features_changed=mark_changed_top_features(values, other_values, k),
        predictions=result.predictions,
        other_predictions=other.predictions,
        sample_weight=row_sample.weights,
        target=result.target,
        feature_names=np.array(names, object),
        output=result.output,
        alpha=float(alpha),
        k=min(int(k), len(names)),
    )
