"""Top-k rankings, with their verified ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from sklearn_uxai._plots.ranking import RankingDisplay
from sklearn_uxai._results.base import RowResult, per_row
from sklearn_uxai._runtime.validation import check_choice
from sklearn_uxai._statistics.intervals import compute_upper_quantile
from sklearn_uxai._statistics.ranks import compute_verified_ranks
from sklearn_uxai._summaries.frame_columns import format_mixed_values
from sklearn_uxai._summaries.json_values import transpose_columns
from sklearn_uxai._typing import Floats, Indices, Mask

# The entries of a wide table for a rank that no feature fills, by the kind of their dtype.
_UNFILLED_VALUES = {"b": False, "f": np.nan, "i": 0, "O": None}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ranking(RowResult):
    """Each row's top k features, and how many of those ranks are verified.

    With probability at least ``1 - alpha``, every verified rank of a row is correct, in the scope
    ``over``. Where ranks cannot be separated, signs and rank intervals can often still be
    verified. ``result[rows]`` selects rows by integer index.

    Attributes
    ----------
    order : ndarray of shape (n_samples, k)
        The indices of the top features, the most important first. With a ``direction``,
        a row in which fewer than k features have that sign is padded with -1.
    n_verified : ndarray of shape (n_samples,)
        The number of verified leading entries of ``order``. For a set guarantee, k or 0.
    sign_verified : ndarray of bool, shape (n_samples, n_features)
        Whether the value's sign is verified. A row's verified signs are jointly correct with
        probability ``1 - alpha``.
    rank_interval : ndarray of shape (n_samples, n_features, 2)
        Each feature's best and worst rank, from 1. Each covers with probability ``1 - alpha``.
    replication : ndarray of shape (n_samples, k)
        The probability that one model, fitted on new data, has the same first 1, 2, ... k ranks.
        NaN without members that were fitted on subsamples.
    blocking : ndarray of shape (n_samples, 2)
        The first pair of features that could not be separated, or -1 if all ranks are verified.
    out_of_budget : ndarray of bool, shape (n_samples,)
        Whether a larger ``max_evaluations`` might have verified more.
    n_evaluations : ndarray of shape (n_samples,)
        The number of evaluations per member for the row. Zero for closed forms.
    values : ndarray of shape (n_samples, n_features)
        The estimates. Those far from the top k are imprecise, and they need not sum to the
        prediction.
    low, high : ndarray of shape (n_samples, n_features)
        Each value's interval in the scope ``over``, at the level ``1 - alpha``. For a
        deployed model over new data, it is a prediction interval for one retrained model.
    feature_values : ndarray of shape (n_samples, n_features)
        The rows' feature values. NaN for a group, and for a column that the model does not use.
    standard_error : ndarray of shape (n_samples, n_features)
        The values' standard errors.
    member_std : ndarray of shape (n_samples, n_features)
        Their standard deviation across members. NaN for a single model.
    agreement : ndarray of shape (n_samples,)
        The fraction of members whose top k equals that of the other members' mean. A
        verified ranking applies to the mean, and individual members may differ from it.
    predictions, base_values : ndarray of shape (n_samples,)
        The explained output for the row, and its mean over the background. NaN in a ranking that
        is not of rows, or that an earlier release stored.
    novel : ndarray of bool, shape (n_samples,)
        Whether the row has a value unlike any in training, as in :class:`Attributions`.
    target : ndarray of shape (n_samples,)
        The class explained for each row. None for a regressor.
    index : pandas.Index or ndarray of shape (n_samples,)
        The input's index, or the row indices.
    feature_names : ndarray of shape (n_features,)
        The names of the columns and groups.
    alpha : float
        The maximum probability that any verified rank of a row is incorrect.
    over : {"sampling", "members", "data"}
        The guarantee's source of randomness.
    guarantee : {"order", "set"}
        Whether the order or the set of the top k was verified.
    absolute : bool
        Whether features are ranked by absolute value.
    direction : {"positive", "negative"} or None
        The sign that a ranked feature's attribution must have.
    output : str
        The explained output.
    method : str
        The methods that were used, joined by "+" if there were several.
    n_members : int
        The number of members.
    n_background : int
        The number of background rows.
    population : str
        The population that the background represents, as in :class:`Attributions`.

    Examples
    --------
    >>> from sklearn_uxai import verify_ranking
    >>> ranking = verify_ranking([0.2, -0.9, 0.5, 0.21], [0.001] * 4)
    >>> ranking.to_frame()[["rank", "feature", "verified"]]
       rank feature  verified
    0     1      x1      True
    0     2      x2      True
    0     3      x3     False
    """

    order: Indices = per_row()
    n_verified: Indices = per_row()
    sign_verified: Mask = per_row()
    rank_interval: Indices = per_row()
    replication: Floats = per_row()
    blocking: Indices = per_row()
    out_of_budget: Mask = per_row()
    n_evaluations: Indices = per_row()
    values: Floats = per_row()
    low: Floats = per_row()
    high: Floats = per_row()
    feature_values: NDArray[Any] = per_row()
    standard_error: Floats = per_row()
    member_std: Floats = per_row()
    agreement: Floats = per_row()
    predictions: Floats = per_row()
    base_values: Floats = per_row()
    novel: Mask = per_row()
    target: NDArray[Any] = per_row()
    feature_names: NDArray[np.object_]
    alpha: float
    over: str
    guarantee: str
    absolute: bool
    direction: str | None
    output: str
    method: str
    n_members: int
    n_background: int
    population: str

    def __repr__(self) -> str:
        k = self.order.shape[1]
        background_text = ""
        if self.n_background:
            background_text = (
                f", population={self.population!r}, for a background of {self.n_background} rows"
            )
        return (
            f"Ranking({len(self)} rows, top-{k} {self.guarantee}, "
            f"{self.n_verified.sum()} of {(self.order >= 0).sum()} ranks verified, "
            f"alpha={self.alpha}, over={self.over!r}{background_text})"
        )

    @property
    def verified(self) -> Mask:
        """The mask of the verified entries of ``order``."""
        return np.arange(self.order.shape[1]) < self.n_verified[:, None]

    @property
    def ranks(self) -> Indices:
        """Each feature's verified rank, or 0. The features of a verified set all get k."""
        return compute_verified_ranks(
            self.order, self.n_verified, self.guarantee, self.values.shape[1]
        )

    def agreement_interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return Wilson's approximate interval for ``agreement``.

        Parameters
        ----------
        level : float, default=0.95
            The interval's coverage.

        Returns
        -------
        low, high : ndarray of shape (n_samples,)
            The bounds of the intervals.
        """
        proportion = self.agreement
        shrinkage = ndtri(compute_upper_quantile(level)) ** 2 / self.n_members
        center = proportion + shrinkage / 2
        half_width = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
        return (center - half_width) / (1 + shrinkage), (center + half_width) / (1 + shrinkage)

    def to_frame(self, layout: str = "long") -> Any:
        """Return a table of the ranked features.

        Parameters
        ----------
        layout : {"long", "wide"}, default="long"
            "long" has one record per row and rank. "wide" has one per row, with columns such as
            ``feature_1``, whose names and dtypes depend on the fitted estimator alone. There, a
            rank that no feature fills has missing values, false flags and rank bounds of 0.

        Returns
        -------
        pandas.DataFrame
            With the input's index. The claims come first: the rank, the sign, the feature's best
            and worst rank, and the probability that a refit has the same ranks up to this one.
            ``over`` is their source of randomness. ``feature_value`` is text, unless the layout is
            long and all features are numeric.
        """
        check_choice(layout, "layout", ("long", "wide"))
        if layout == "wide":
            return self._build_wide_frame(self._get_wide_columns())
        rows, rank_indices = np.nonzero(self.order >= 0)
        columns = {"rank": rank_indices + 1} | self._select_ranks(rows, rank_indices)
        columns["feature_value"] = format_mixed_values(columns["feature_value"])
        record_counts = np.bincount(rows, minlength=len(self))
        return self._build_frame(
            record_counts, columns | {"agreement": self.agreement[rows], "over": self.over}
        )

    def _get_row_columns(self) -> dict[str, NDArray[Any]]:
        return {
            "target": self.target,
            "prediction": self.predictions,
            "base_value": self.base_values,
            "novel": self.novel,
            "n_verified": self.n_verified,
            "out_of_budget": self.out_of_budget,
            "agreement": self.agreement,
        }

    def _select_ranks(self, rows: Indices, rank_indices: Indices) -> dict[str, NDArray[Any]]:
        """Return the columns that describe the feature at each pair of a row and a rank."""
        features = self.order[rows, rank_indices]
        columns = {
            "feature": self.feature_names[features],
            "verified": self.verified[rows, rank_indices],
            "sign_verified": self.sign_verified[rows, features],
            "best_rank": self.rank_interval[rows, features, 0],
            "worst_rank": self.rank_interval[rows, features, 1],
            "replication": self.replication[rows, rank_indices],
            "feature_value": self.feature_values[rows, features],
            "value": self.values[rows, features],
        }
        names = ("low", "high", "standard_error", "member_std")
        return columns | {name: getattr(self, name)[rows, features] for name in names}

    def _get_wide_columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = self._get_row_columns() | {"over": self.over}
        rows = np.arange(len(self))
        for rank_index, features in enumerate(self.order.T):
            rank_columns = self._select_ranks(rows, np.full_like(rows, rank_index))
            rank_columns["feature_value"] = rank_columns["feature_value"].astype(object)
            for name, array in rank_columns.items():
                array[features < 0] = _UNFILLED_VALUES[array.dtype.kind]
                columns[f"{name}_{rank_index + 1}"] = array
        return columns

    def __uxai_record__(self) -> dict[str, Any]:
        """Return the only row as nested dicts and lists, for `explain_record`."""
        (record,) = transpose_columns(self._get_row_columns())
        rows, rank_indices = np.nonzero(self.order >= 0)
        rank_columns = {"rank": rank_indices + 1} | self._select_ranks(rows, rank_indices)
        return record | {
            "output": self.output,
            "over": self.over,
            "alpha": self.alpha,
            "guarantee": self.guarantee,
            "ranking": transpose_columns(rank_columns),
        }

    def plot(self, row: int = 0, **options: Any) -> Any:
        """Draw one row's ranking, distinguishing verified from unverified ranks.

        Parameters
        ----------
        row : int, default=0
            The row's index.
        **options : dict
            Passed to the display's ``from_result``, such as ``ax``.

        Returns
        -------
        RankingDisplay
            Holds ``ax_`` and ``figure_``.
        """
        return RankingDisplay.from_result(self, row=row, **options)
