"""Candidate models' predictive scores, stabilities and importances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from sklearn_uxai._plots.model_comparison import ModelComparisonDisplay
from sklearn_uxai._results.base import Result, per_row
from sklearn_uxai._runtime.extras import import_extra
from sklearn_uxai._statistics.candidates import (
    Shortlist,
    compute_feature_agreement,
    compute_pair_agreement,
    compute_stability_intervals,
    create_shortlist,
)
from sklearn_uxai._statistics.intervals import compute_upper_quantile
from sklearn_uxai._typing import Floats, Indices, Mask


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelComparison(Result):
    """The result of :func:`compare_models`. It holds no rows and no models.

    Every standard error and interval is over new data sets of the same size.
    ``comparison[names]`` compares some of the candidates, and iterating gives their names.

    Attributes
    ----------
    names : ndarray of shape (n_candidates,)
        The candidates' names.
    fold_scores : ndarray of shape (n_candidates, n_splits)
        The predictive score on each split.
    score_standard_errors : ndarray of shape (n_candidates,)
        The standard errors of ``scores``, corrected for the overlap of the training folds.
    stabilities : ndarray of shape (n_candidates,)
        :attr:`Attributions.stability` on the held-out rows: signal / (signal + variance over new
        training sets), from 0 to 1.
    stability_standard_errors, stability_degrees_of_freedom : ndarray of shape (n_candidates,)
        Their standard errors, from the training set, its subsamples and the held-out rows.
    why_useless : ndarray of shape (n_candidates,)
        The reason why a candidate cannot be ``best_``. Empty if it can.
    importances : ndarray of shape (n_candidates, n_features)
        As in :class:`Importance`, on the held-out rows. Zero for a feature that is not used.
    importance_intervals : ndarray of shape (n_candidates, n_features, 2)
        The 95% interval of each, as (low, high). NaN with fewer than 10 independent held-out rows
        or groups, and where the stability is NaN.
    attribution_products : ndarray of shape (n_candidates, n_candidates, n_features)
        The mean product of two candidates' attributions, from which agreement is computed.
    feature_names : ndarray of shape (n_features,)
        The names of the columns and groups.
    scoring : str
        The name of the predictive score.
    constant_score : float
        The score of a model that ignores ``X``. NaN if the scorer rejects that model.
    within : float or None
        The parameter of :func:`compare_models`.
    output : str
        The explained output.
    target : ndarray
        The classes that were explained. None for a regressor.
    n_rows, n_training_rows : int
        The number of explained rows, and the size of the training sets that stability refers to.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Lasso, Ridge
    >>> from sklearn_uxai import compare_models
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> candidates = {"ridge": Ridge(0.1), "lasso": Lasso(1.0)}
    >>> comparison = compare_models(candidates, X, y, random_state=0)
    >>> comparison.to_frame()["score"].round(2).to_dict()
    {'ridge': 0.48, 'lasso': 0.34}
    >>> sorted(comparison["lasso"].to_importance_frame().index[:2])
    ['bmi', 's5']
    """

    names: NDArray[np.object_] = per_row()
    fold_scores: Floats = per_row()
    score_standard_errors: Floats = per_row()
    stabilities: Floats = per_row()
    stability_standard_errors: Floats = per_row()
    stability_degrees_of_freedom: Floats = per_row()
    why_useless: NDArray[np.object_] = per_row()
    importances: Floats = per_row()
    importance_intervals: Floats = per_row()
    attribution_products: Floats
    feature_names: NDArray[np.object_]
    scoring: str
    constant_score: float
    within: float | None
    output: str
    target: NDArray[Any]
    n_rows: int
    n_training_rows: int

    def __repr__(self) -> str:
        return (
            f"ModelComparison({len(self)} candidates x {len(self.feature_names)} features, "
            f"best_={self.best_!r}, scoring={self.scoring!r})"
        )

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, names: str | Sequence[str]) -> Self:
        """Select candidates by name. ``best_`` and the agreement then refer to those alone."""
        known_names = self.names.tolist()
        selected_names = list(dict.fromkeys(np.atleast_1d(np.asarray(names, object))))
        if not selected_names or not set(selected_names) <= set(known_names):
            raise KeyError(f"Select one or more of the candidates {known_names}, got {names!r}.")
        indices = [known_names.index(name) for name in selected_names]
        selected_fields = {
            f.name: getattr(self, f.name)[indices] for f in fields(self) if "row_axis" in f.metadata
        }
        products = self.attribution_products[np.ix_(indices, indices)]
        return replace(self, **selected_fields, attribution_products=products)

    @property
    def scores(self) -> Floats:
        """Each candidate's mean predictive score over the splits. Greater is better."""
        return self.fold_scores.mean(axis=1)

    @property
    def is_useful(self) -> Mask:
        """Whether each candidate predicts better than a constant, so that it can be ``best_``."""
        return self.why_useless == ""

    @property
    def _shortlist(self) -> Shortlist:
        scores = np.where(self.is_useful, self.scores, np.nan)
        return create_shortlist(scores, self.stabilities, self.fold_scores, self.within)

    @property
    def min_score(self) -> float:
        """The lowest score that ``best_`` may have. NaN if all candidates are useless."""
        return self._shortlist.min_score

    @property
    def best_(self) -> str | None:
        """The useful candidate that :func:`most_stable` selects, or None if all are useless."""
        if not self.is_useful.any():
            return None
        return self.names[self._shortlist.select_most_stable(self.stabilities)]

    @property
    def verdicts(self) -> list[str]:
        """For each candidate, "best" or the reason why it is not."""
        conditions = {
            "useless": ~self.is_useful,
            "best": self.names == self.best_,
            "stability unknown": np.isnan(self.stabilities),
            "less stable": self._shortlist.is_included,
        }
        return np.select(list(conditions.values()), list(conditions), "lower score").tolist()

    @property
    def agreement(self) -> Floats:
        """How alike two candidates' attributions are, of shape (n_candidates, n_candidates).

        For attributions a and b it is 2Σab / (Σa² + Σb²), over the held-out rows and the features:
        1 if they are equal, 0 if they are unrelated or use different features, and -1 if they are
        opposite. It is NaN if both are zero.
        """
        return compute_pair_agreement(self.attribution_products)

    @property
    def feature_agreement(self) -> Floats:
        """The same measure for each feature, summed over all pairs of useful candidates.

        It is NaN if fewer than two are useful, or if none of them uses the feature.
        """
        is_useful = self.is_useful
        return compute_feature_agreement(self.attribution_products[np.ix_(is_useful, is_useful)])

    @property
    def feature_order(self) -> Indices:
        """The feature indices, by their highest importance in a useful candidate, descending."""
        importances = self.importances[self.is_useful] if self.is_useful.any() else self.importances
        return np.argsort(-importances.max(axis=0), kind="stable")

    def score_interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return an interval for each candidate's expected score, on training sets like the folds.

        Parameters
        ----------
        level : float, default=0.95
            The approximate probability that any one interval covers its target.

        Returns
        -------
        low, high : ndarray of shape (n_candidates,)
            The bounds of the intervals.
        """
        quantile = stdtrit(self.fold_scores.shape[1] - 1, compute_upper_quantile(level))
        half_widths = quantile * self.score_standard_errors
        return self.scores - half_widths, self.scores + half_widths

    def stability_interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return an interval for each candidate's stability.

        Parameters
        ----------
        level : float, default=0.95
            The approximate probability that any one interval covers its target.

        Returns
        -------
        low, high : ndarray of shape (n_candidates,)
            The bounds of the intervals.
        """
        return compute_stability_intervals(
            self.stabilities,
            self.stability_standard_errors,
            self.stability_degrees_of_freedom,
            compute_upper_quantile(level),
        )

    def to_frame(self) -> Any:
        """Return a table with one record per candidate.

        Returns
        -------
        pandas.DataFrame
            The score and the stability with their standard errors, and the verdict.
        """
        pandas = import_extra("pandas", "plot")
        columns = {
            "score": self.scores,
            "score_standard_error": self.score_standard_errors,
            "stability": self.stabilities,
            "stability_standard_error": self.stability_standard_errors,
            "verdict": self.verdicts,
        }
        return pandas.DataFrame(columns, pandas.Index(self.names, name="candidate"))

    def to_importance_frame(self) -> Any:
        """Return a table with one record per feature, the most important first.

        Returns
        -------
        pandas.DataFrame
            Each candidate's importance under its name, and ``feature_agreement`` in a last column.
        """
        pandas = import_extra("pandas", "plot")
        order = self.feature_order
        return pandas.DataFrame(
            np.column_stack([self.importances.T, self.feature_agreement])[order],
            index=pandas.Index(self.feature_names[order], name="feature"),
            columns=[*self.names, "feature_agreement"],
        )

    def plot(self, **options: Any) -> Any:
        """Draw the scores, the stabilities and the importances.

        Parameters
        ----------
        **options : dict
            Passed to :meth:`ModelComparisonDisplay.from_result`, such as ``max_features``.

        Returns
        -------
        ModelComparisonDisplay
            Holds ``ax_`` and ``figure_``.
        """
        return ModelComparisonDisplay.from_result(self, **options)
