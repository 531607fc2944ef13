"""Counterfactuals: modified rows for which the members meet a goal."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing

from sklearn_uxai._persistence.frames import pack_frame, trim_categories, unpack_frame
from sklearn_uxai._plots.uncertainty import CounterfactualDisplay
from sklearn_uxai._results.base import RowResult, per_row
from sklearn_uxai._summaries.frame_columns import format_mixed_values
from sklearn_uxai._typing import Floats, Indices, Mask


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Counterfactuals(RowResult):
    """For each row, a few changes after which the members meet a goal.

    They describe the model, not the causal effect of making those changes. ``result[rows]``
    selects rows by integer index.

    Attributes
    ----------
    rows : array, sparse matrix or data frame
        The changed rows, in the input's container. Those that were not ``found`` are unchanged.
    found : ndarray of bool, shape (n_samples,)
        Whether the row met the goal already, or was changed to meet it.
    has_margin : ndarray of bool, shape (n_samples,)
        Whether it meets the goal with a safety margin, so that retrained models are expected to
        agree. Changes without one are returned only where none with one were found.
    n_changed : ndarray of shape (n_samples,)
        The number of features that were changed. It is 0 for a row that met the goal already.
    feature_values, new_feature_values : ndarray of shape (n_samples, n_columns)
        The feature values before and after the changes.
    predictions, new_predictions : ndarray of shape (n_samples,)
        The members' mean output before and after, or that of a deployed model.
    prediction_std, new_prediction_std : ndarray of shape (n_samples,)
        Its standard deviation across members. NaN for a single model.
    member_predictions : ndarray of shape (n_members, n_samples, 2)
        Each member's output before and after.
    target, new_target : ndarray of shape (n_samples,)
        The class that those outputs are for. None for a regressor.
    index : pandas.Index or ndarray of shape (n_samples,)
        The input's index, or the row indices.
    feature_names : ndarray of shape (n_columns,)
        The names of the columns.
    identifier_columns : ndarray of int
        The columns whose categories may identify other rows. Stored files list only those in use.
    goal : "certain", label or tuple
        The requested goal.
    output : str
        The name of the output.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> explainer = ExplanationUncertainty(DecisionTreeClassifier(), random_state=0).fit(X, y)
    >>> result = explainer.counterfactuals(X[:1], goal=1)
    >>> explainer.predict(X[:1]), explainer.predict(result.rows)
    (array([0]), array([1]))
    """

    rows: Any
    found: Mask = per_row()
    has_margin: Mask = per_row()
    n_changed: Indices = per_row()
    feature_values: NDArray[Any] = per_row()
    new_feature_values: NDArray[Any] = per_row()
    predictions: Floats = per_row()
    new_predictions: Floats = per_row()
    prediction_std: Floats = per_row()
    new_prediction_std: Floats = per_row()
    member_predictions: Floats = per_row(axis=1)
    target: NDArray[Any] = per_row()
    new_target: NDArray[Any] = per_row()
    feature_names: NDArray[np.object_]
    identifier_columns: Indices
    goal: Any
    output: str

    def __repr__(self) -> str:
        is_changed = self.n_changed > 0
        no_margin_count = (is_changed & ~self.has_margin).sum()
        margin_note = f" ({no_margin_count} without a margin)" if no_margin_count else ""
        return (
            f"Counterfactuals({len(self)} rows, goal={self.goal!r}: {is_changed.sum()} "
            f"changed{margin_note}, {(self.found & (self.n_changed == 0)).sum()} met it already, "
            f"{(~self.found).sum()} not found)"
        )

    def __getitem__(self, rows: Any) -> Self:
        subset = super().__getitem__(rows)
        row_indices = np.atleast_1d(np.arange(len(self))[rows])
        return replace(subset, rows=_safe_indexing(self.rows, row_indices))

    def _get_stored_fields(self) -> dict[str, Any]:
        rows = trim_categories(self.rows, self.identifier_columns)
        return super()._get_stored_fields() | {"rows": rows}

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"rows": pack_frame(state["rows"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"rows": unpack_frame(state["rows"])})

    @property
    def changed(self) -> Mask:
        """The mask of the changed columns in each row."""
        old_values = self.feature_values
        new_values = self.new_feature_values
        # NaN differs from itself, but a value that remains missing is unchanged.
        is_either_present = (old_values == old_values) | (new_values == new_values)
        is_different = (old_values != new_values) & is_either_present
        return np.asarray(is_different & (self.n_changed > 0)[:, None], bool)

    def to_frame(self) -> Any:
        """Return a table with one record per changed column, or one for an unchanged row.

        Returns
        -------
        pandas.DataFrame
            With the input's index. ``value`` and ``new_value`` are text unless all columns are
            numeric.
        """
        is_changed = self.changed
        n_columns = is_changed.shape[1]
        # An extra column gives each unchanged row one record, whose change fields are NaN.
        rows, columns = np.nonzero(np.column_stack([is_changed, ~is_changed.any(axis=1)]))
        is_change_record = columns < n_columns
        columns = columns % n_columns
        per_change_columns = {
            "feature": self.feature_names[columns],
            "value": format_mixed_values(self.feature_values[rows, columns]),
            "new_value": format_mixed_values(self.new_feature_values[rows, columns]),
        }
        per_row_columns = {
            "prediction": self.predictions,
            "new_prediction": self.new_predictions,
            "std": self.prediction_std,
            "new_std": self.new_prediction_std,
            "target": self.target,
            "new_target": self.new_target,
            "has_margin": self.has_margin,
        }
        frame_columns = {"found": self.found[rows]}
        frame_columns |= {
            name: np.where(is_change_record, array, np.nan)
            for name, array in per_change_columns.items()
        }
        frame_columns |= {name: array[rows] for name, array in per_row_columns.items()}
        return self._build_frame(np.bincount(rows, minlength=len(self)), frame_columns)

    def plot(self, row: int = 0, **options: Any) -> Any:
        """Draw the members' outputs for one row, before and after its changes.

        Parameters
        ----------
        row : int, default=0
            The row's index.
        **options : dict
            Passed to :meth:`CounterfactualDisplay.from_result`, such as ``ax``.

        Returns
        -------
        CounterfactualDisplay
            Holds ``ax_`` and ``figure_``.
        """
        return CounterfactualDisplay.from_result(self, row=row, **options)
