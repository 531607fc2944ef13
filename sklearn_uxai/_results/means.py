"""Signed mean attributions over many rows, and their differences between subgroups."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._plots.means import MeanAttributionsDisplay
from sklearn_uxai._results.base import Result
from sklearn_uxai._runtime.extras import import_extra
from sklearn_uxai._statistics.intervals import compute_upper_quantile
from sklearn_uxai._statistics.means import MeanErrors, MeanEstimate, add_unobserved_variances
from sklearn_uxai._summaries.frame_columns import unify_label_types
from sklearn_uxai._summaries.inference import create_unchecked_inference
from sklearn_uxai._summaries.means import score_features
from sklearn_uxai._summaries.subgroup_samples import (
    LabeledRows,
    check_finite_rows,
    compute_subgroup_means,
    create_subgroup_samples,
)
from sklearn_uxai._summaries.subgroups import (
    check_single_class,
    describe_missing_interval,
    encode_groups,
    find_feature_indices,
    resolve_summary_scope,
    split_rows,
    validate_weights,
)
from sklearn_uxai._typing import Floats, Indices

if TYPE_CHECKING:
    from sklearn_uxai._results.attributions import Attributions


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MeanAttributions(Result):
    """Each feature's signed mean attribution, over all rows or in each subgroup.

    Mean Shapley values sum to ``predictions - base_values``. So two subgroups' differences sum to
    the difference in their mean prediction. For a loss, a negative mean says that the feature
    helps, and the base value differs between subgroups because it depends on the labels.
    ``means[features]`` selects features by name or index.

    Attributes
    ----------
    values : ndarray of shape (n_features,) or (n_subgroups, n_features)
        The means, in the units of ``output``. With ``n_retrains``, those of the deployed model.
    feature_names : ndarray of shape (n_features,)
        The names of the columns and groups.
    subgroups : ndarray of shape (n_subgroups,) or None
        The labels of the subgroups.
    n_rows : ndarray of shape (n_subgroups,) or (1,)
        The number of rows with a positive weight in each subgroup.
    predictions, base_values : ndarray of shape (n_subgroups,) or (1,)
        Each subgroup's mean output and mean base value.
    output : str
        The explained output.
    target : ndarray of shape (1,)
        The class that was explained. None for a regressor or a loss.
    over : {"sampling", "members", "data"}
        The intervals' source of randomness, in addition to row sampling.
    unit_type : {"rows", "groups", "blocks"}
        What was treated as independent in row sampling.
    population : str
        The population that the background represents, as in :class:`Attributions`.
    why_no_interval : ndarray of str, shape (n_subgroups,) or (1,)
        The reason why a subgroup has no valid interval. Empty if it has one.
    errors, difference_errors : dict
        The variances from which the intervals of means and of differences are computed.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> explainer = ExplanationUncertainty(LinearRegression(), random_state=0).fit(X, y)
    >>> means = explainer.explain(X).compare_means(by="sex")
    >>> difference, low, high = means[["bp", "age"]].difference(2, 1)
    >>> (low > 0).tolist()
    [True, False]
    """

    values: Floats
    feature_names: NDArray[np.object_]
    subgroups: NDArray[np.object_] | None
    n_rows: Indices
    predictions: Floats
    base_values: Floats
    output: str
    target: NDArray[Any]
    over: str
    unit_type: str
    population: str
    why_no_interval: NDArray[np.object_]
    errors: dict[str, Floats]
    difference_errors: dict[str, Floats]

    def __repr__(self) -> str:
        subgroup_text = "" if self.subgroups is None else f" x {len(self.subgroups)} subgroups"
        return (
            f"MeanAttributions({len(self)} features{subgroup_text}, output={self.output!r}, "
            f"over={self.over!r}, unit_type={self.unit_type!r})"
        )

    def __len__(self) -> int:
        return len(self.feature_names)

    def __getitem__(self, features: Any) -> Self:
        """Select features by name, index, slice or mask."""
        indices = find_feature_indices(features, self.feature_names)
        return replace(
            self,
            values=self.values[..., indices],
            feature_names=self.feature_names[indices],
            errors={name: x[..., indices] for name, x in self.errors.items()},
            difference_errors={name: x[..., indices] for name, x in self.difference_errors.items()},
        )

    def confidence_interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return an interval for each mean, or raise if no subgroup has a valid one.

        Parameters
        ----------
        level : float, default=0.95
            The probability that any one interval covers its target.

        Returns
        -------
        low, high : ndarray, shaped as ``values``
            The bounds of the intervals. NaN for a subgroup that has a ``why_no_interval``.
        """
        probability = compute_upper_quantile(level)
        if all(self.why_no_interval):
            raise ValueError(self.why_no_interval[0])
        return MeanErrors(**self.errors).compute_interval(self.values, probability)

    def difference(
        self, first: Any, second: Any, level: float = 0.95
    ) -> tuple[Floats, Floats, Floats]:
        """Return one subgroup's means minus another's, or raise if either has no valid interval.

        Parameters
        ----------
        first, second : label
            Two of ``subgroups``.
        level : float, default=0.95
            The probability that any one interval covers its target.

        Returns
        -------
        difference, low, high : ndarray of shape (n_features,)
            The differences, and the bounds of their intervals.
        """
        labels = [] if self.subgroups is None else self.subgroups.tolist()
        if first not in labels or second not in labels:
            raise ValueError(
                f"first and second must be among the subgroups {labels}, got first={first!r} and "
                f"second={second!r}. Subgroups come from compare_means(by=...)."
            )
        i = labels.index(first)
        j = labels.index(second)
        if reason := self.why_no_interval[i] or self.why_no_interval[j]:
            raise ValueError(reason)
        return self._compute_difference(i, j, level)

    def _compute_difference(self, i: int, j: int, level: float) -> tuple[Floats, Floats, Floats]:
        differences = self.values[i] - self.values[j]
        errors = MeanErrors(**{name: x[:, i, j] for name, x in self.difference_errors.items()})
        return differences, *errors.compute_interval(differences, compute_upper_quantile(level))

    def to_frame(self, baseline: Any = None) -> Any:
        """Return a table with one record per feature and subgroup, the largest effect first.

        Parameters
        ----------
        baseline : label, default=None
            The subgroup from which differences are taken. By default, the first that has intervals.

        Returns
        -------
        pandas.DataFrame
            With the 95% interval, which is NaN where there is none. Subgroups also get their
            difference from ``baseline``, with its interval. ``over`` is the intervals' source of
            randomness.
        """
        pandas = import_extra("pandas", "plot")
        labels = [] if self.subgroups is None else self.subgroups.tolist()
        if baseline is not None and baseline not in labels:
            raise ValueError(
                f"baseline must be among the subgroups {labels}, got baseline={baseline!r}."
            )
        level = 0.95
        low, high = MeanErrors(**self.errors).compute_interval(
            self.values, compute_upper_quantile(level)
        )
        columns = {"mean": self.values, "low": low, "high": high}
        order = np.argsort(-score_features(self), kind="stable")
        index = pandas.Index(self.feature_names[order], name="feature")
        if labels:
            index = pandas.MultiIndex.from_product(
                [index, unify_label_types(labels)], names=["feature", "subgroup"]
            )
            has_interval = self.why_no_interval == ""
            j = int(has_interval.argmax()) if baseline is None else labels.index(baseline)
            differences = np.array(
                [self._compute_difference(i, j, level) for i in range(len(labels))]
            )
            differences[j] = np.nan
            names = ("difference", "difference_low", "difference_high")
            columns |= dict(zip(names, differences.swapaxes(0, 1), strict=True))
        sorted_columns = {name: array.T[order].ravel() for name, array in columns.items()}
        return pandas.DataFrame(sorted_columns | {"over": self.over}, index)

    def plot(self, **options: Any) -> Any:
        """Draw the means with their intervals.

        Parameters
        ----------
        **options : dict
            Passed to :meth:`MeanAttributionsDisplay.from_result`, such as ``ax``.

        Returns
        -------
        MeanAttributionsDisplay
            Holds ``ax_`` and ``figure_``.
        """
        return MeanAttributionsDisplay.from_result(self, **options)


def build_mean_attributions(
    result: Attributions, by: Any, groups: Any, sample_weight: Any, over: str, block_size: Any
) -> MeanAttributions:
    """Compute `Attributions.compare_means`. Errors are NaN where there is no valid interval."""
    check_finite_rows(result, "the result")
    check_single_class(result, "A signed mean")
    design = result.retraining
    scope, design_reason = resolve_summary_scope(design, over)
    weights = validate_weights(sample_weight, result.index, "sample_weight")
    group_indices = None if groups is None else encode_groups(groups, result.index, "groups")[0]
    subgroups, labels = split_rows(result, by)
    rows = LabeledRows(result, weights, subgroups, labels or [None])
    samples, unit_type = create_subgroup_samples([rows], group_indices, block_size)
    reasons = [
        design_reason or describe_missing_interval(design, scope, sample, groups is not None)
        for sample in samples
    ]
    inference = create_unchecked_inference(result, scope)
    estimates = add_unobserved_variances(
        [MeanEstimate.from_inference(inference, sample) for sample in samples]
    )
    errors = MeanErrors.from_list([estimate.compute_errors() for estimate in estimates])
    difference_errors = MeanErrors.from_list(
        [
            MeanErrors.from_list([left.compute_difference_errors(right) for right in estimates])
            for left in estimates
        ]
    )
    diagonal = np.arange(len(samples))
    difference_errors.variances[:, diagonal, diagonal] = 0
    has_no_interval = np.array(list(map(bool, reasons)))
    errors.variances[:, has_no_interval] = np.nan
    difference_errors.variances[:, has_no_interval[:, None] | has_no_interval] = np.nan
    # The higher moments of a few rows could reveal those rows' values.
    errors.tail_margins[np.isnan(errors.variances[:2])] = np.nan
    difference_errors.tail_margins[np.isnan(difference_errors.variances[:2])] = np.nan
    values = np.array([estimate.values for estimate in estimates])
    return MeanAttributions(
        values=values if labels else values[0],
        feature_names=result.feature_names,
        subgroups=np.fromiter(labels, object) if labels else None,
        n_rows=np.array([len(sample.rows) for sample in samples]),
        predictions=compute_subgroup_means(result.predictions, samples),
        base_values=compute_subgroup_means(result.base_values, samples),
        output=result.output,
        target=np.fromiter(result.target[:1].tolist(), object),
        over=scope,
        unit_type=unit_type,
        population=result.population,
        why_no_interval=np.array(reasons, object),
        errors=errors._asdict(),
        difference_errors=difference_errors._asdict(),
    )
