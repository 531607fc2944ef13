"""The quality of each row's explanation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._plots.quality import CohortDisplay, ConfidenceDisplay
from sklearn_uxai._results.base import RowResult, per_row
from sklearn_uxai._runtime.extras import import_extra
from sklearn_uxai._statistics.cohorts import adjust_pvalues_holm, compare_cohort_values
from sklearn_uxai._statistics.quality import METRIC_SIGNS
from sklearn_uxai._typing import Floats, Mask

# The cause of NaN in each metric that can be undefined, for `Quality.notes`.
_NAN_REASONS = {
    "variance": "there is a single member",
    "complexity": "every attribution is zero",
    "faithfulness": "the attributions, or the effects of hiding each feature, are all equal",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quality(RowResult):
    """Five metrics of each row's explanation, averaged over the members.

    They are defined in :mod:`sklearn_uxai.metrics`. A metric is NaN if it is undefined for
    every member, and ``notes`` gives the reason. ``result[rows]`` selects rows by integer index.

    Attributes
    ----------
    variance : ndarray of shape (n_samples,)
        The mean of ``feature_variance``. Lower is better.
    complexity : ndarray of shape (n_samples,)
        The entropy of the normalized absolute attributions. Lower is simpler.
    monotonicity : ndarray of shape (n_samples,)
        The fraction of features that move the output in the direction of their attribution.
    efficiency : ndarray of shape (n_samples,)
        The fraction of members whose ``efficiency_gap`` is within a thousandth of the
        output's range.
    faithfulness : ndarray of shape (n_samples,)
        The correlation of the attributions with the effects of masking each feature.
    efficiency_gap : ndarray of shape (n_samples,)
        The absolute difference between the prediction and the base value plus the attributions.
    feature_variance : ndarray of shape (n_samples, n_features)
        The variance of each attribution across members.
    confidence : ndarray of shape (n_samples,)
        The highest mean probability, minus ``1 / n_classes``. NaN for a regressor.
    uncertain : ndarray of bool, shape (n_samples,)
        Whether the members disagree on the prediction unusually much.
    unconfident : ndarray of bool, shape (n_samples,)
        Whether ``confidence`` is below Q1 - 1.5 IQR of that of held-out rows.
    index : pandas.Index or ndarray of shape (n_samples,)
        The input's index, or the row indices.
    feature_names : ndarray of shape (n_features,)
        The names of the columns and groups.
    output : str
        The explained output.
    method : str
        The methods that were used.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> X, y = load_diabetes(return_X_y=True)
    >>> quality = ExplanationUncertainty(Ridge(), random_state=0).fit(X, y).evaluate(X)
    >>> bool(quality.compare_cohorts().loc["variance", "p_adjusted"] < 0.05)
    True
    """

    variance: Floats = per_row()
    complexity: Floats = per_row()
    monotonicity: Floats = per_row()
    efficiency: Floats = per_row()
    faithfulness: Floats = per_row()
    efficiency_gap: Floats = per_row()
    feature_variance: Floats = per_row()
    confidence: Floats = per_row()
    uncertain: Mask = per_row()
    unconfident: Mask = per_row()
    feature_names: NDArray[np.object_]
    output: str
    method: str

    def __repr__(self) -> str:
        means = ", ".join(f"{name}={self.mean(name):.3g}" for name in METRIC_SIGNS)
        return f"Quality({len(self)} rows, {self.uncertain.sum()} uncertain; on average {means})"

    def mean(self, metric: str) -> float:
        """Return a metric's mean over the rows on which it is defined.

        Parameters
        ----------
        metric : str
            The name of one of the five metrics.

        Returns
        -------
        float
            NaN if it is undefined on every row.
        """
        if metric not in METRIC_SIGNS:
            raise ValueError(f"metric must be one of {list(METRIC_SIGNS)}, got metric={metric!r}.")
        values = getattr(self, metric)
        return np.nan if np.isnan(values).all() else float(np.nanmean(values))

    @property
    def notes(self) -> dict[str, str]:
        """The reason for the NaN values of each metric that has any."""
        nan_counts = {name: int(np.isnan(getattr(self, name)).sum()) for name in _NAN_REASONS}
        return {
            name: f"NaN for {nan_count} of {len(self)} rows: {_NAN_REASONS[name]}"
            for name, nan_count in nan_counts.items()
            if nan_count
        }

    def cohort(self, rule: Any = "variance") -> Mask:
        """Return the mask of the rows in the uncertain cohort.

        Parameters
        ----------
        rule : {"variance", "confidence"} or array-like of bool, default="variance"
            Whether to use ``uncertain``, ``unconfident``, or a custom mask.

        Returns
        -------
        ndarray of bool, shape (n_samples,)
            The mask.
        """
        if isinstance(rule, str) and rule in ("variance", "confidence"):
            return self.uncertain if rule == "variance" else self.unconfident
        mask = np.asarray(rule)
        if mask.dtype != bool or mask.shape != (len(self),):
            description = repr(rule) if mask.ndim == 0 else f"{mask.dtype} of shape {mask.shape}"
            raise ValueError(
                f"rule must be 'variance', 'confidence' or {len(self)} booleans, got {description}."
            )
        return mask

    def compare_cohorts(self, rule: Any = "variance", *, by_feature: bool = False) -> Any:
        """Test whether explanations are worse on uncertain rows.

        Each record is a one-sided Mann-Whitney test on one value per row, with Holm's
        correction across the records. Some increase in variance is inevitable, since
        members cannot disagree on a prediction without disagreeing on its attributions.

        Parameters
        ----------
        rule : {"variance", "confidence"} or array-like of bool, default="variance"
            As for :meth:`cohort`.
        by_feature : bool, default=False
            Whether to compare each feature's variance instead of the five metrics.

        Returns
        -------
        pandas.DataFrame
            Each cohort's size, mean and standard deviation; ``effect_size``, the
            rank-biserial correlation, which is positive where uncertain rows are worse;
            ``p_value``; ``p_adjusted``; and a ``note`` that explains any NaN.
        """
        is_uncertain = self.cohort(rule)
        # Each comparison is a label, a metric and one value per row.
        if by_feature:
            comparisons = [
                (name, "variance", variances)
                for name, variances in zip(self.feature_names, self.feature_variance.T, strict=True)
            ]
        else:
            comparisons = [(metric, metric, getattr(self, metric)) for metric in METRIC_SIGNS]
        records = {
            name: compare_cohort_values(values, is_uncertain, METRIC_SIGNS[metric])
            for name, metric, values in comparisons
        }
        pandas = import_extra("pandas", "plot")
        table = pandas.DataFrame(list(records.values()), index=list(records))
        table["p_adjusted"] = adjust_pvalues_holm(table["p_value"].to_numpy())
        cohort_note = ""
        if is_uncertain.all():
            cohort_note = "every row is uncertain"
        elif not is_uncertain.any():
            cohort_note = "no row is uncertain"
        metric_notes = self.notes
        table["note"] = [metric_notes.get(metric, cohort_note) for _, metric, _ in comparisons]
        return table.rename_axis("feature" if by_feature else "metric")

    def to_frame(self) -> Any:
        """Return a table with one record per row.

        Returns
        -------
        pandas.DataFrame
            With the input's index.
        """
        names = [*METRIC_SIGNS, "efficiency_gap", "confidence", "uncertain", "unconfident"]
        return self._build_frame(1, {name: getattr(self, name) for name in names})

    def plot(self, metric: str | None = None, **options: Any) -> Any:
        """Compare the cohorts, or draw one metric against confidence.

        Parameters
        ----------
        metric : str, default=None
            If given, the metric to draw against confidence.
        **options : dict
            Passed to the display's ``from_result``, such as ``ax``.

        Returns
        -------
        CohortDisplay or ConfidenceDisplay
            Holds ``ax_`` and ``figure_``.
        """
        if metric is None:
            return CohortDisplay.from_result(self, **options)
        return ConfidenceDisplay.from_result(self, metric=metric, **options)
