"""Turns the `background` parameter into rows."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse

from sklearn_uxai._background.balancing import select_representative_rows
from sklearn_uxai._background.base import Background, FixedBackground, SampledBackground
from sklearn_uxai._background.mean_row import compute_mean_row
from sklearn_uxai._background.stratification import (
    MAX_FIXED_BACKGROUND_ROWS,
    StratifiedSample,
    sample_training_rows,
)
from sklearn_uxai._engine.schema import InputSchema
from sklearn_uxai._ensemble.fit_params import check_row_weights
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._game.categorical_columns import find_categorical_columns, find_lookup_columns
from sklearn_uxai._game.output import OutputSpec
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats

# The background size where time is proportional to it, and the lower limit of the memory bound.
# It is a choice of cost, which no benchmark sets.
_SMALL_BACKGROUND_SIZE = 100
# Caps the sampled background; benchmarks/background.py measures the error that remains.
_MAX_SAMPLED_ROWS = 4096
# Bounds the memory of all members' encoded backgrounds, at 256 MB of floats.
_MAX_ENCODED_ENTRIES = 2**25
# The mean of this many members orders the training rows about as the mean of all does.
# benchmarks/background.py checks the resulting error, for ensembles of 30 members.
_N_PROXY_MEMBERS = 4
# Enough rows for an encoder to show the width of its output.
_WIDTH_SAMPLE_SIZE = 8


def check_background(background: Any) -> None:
    """Raise unless the parameter is a name, a row count or a table."""
    is_count = isinstance(background, Integral) and not isinstance(background, bool)
    is_table = hasattr(background, "__len__") and not isinstance(background, str)
    if is_table:
        return
    is_valid = background >= 1 if is_count else background in ("auto", "mean", "all")
    if not is_valid:
        raise ValueError(
            "background must be 'auto', a positive number of rows, 'mean', 'all' or a table of "
            f"rows, but is {background!r}."
        )


@dataclass(frozen=True, eq=False)
class BackgroundRequest:
    """The `background` parameter, with the training rows' weights.

    Attributes
    ----------
    option : str, int or table
        The `background` parameter.
    fixed_rows : Table or None
        The user's rows in the training set's container, or an empty text.
    weights : ndarray of shape (n_rows,) or None
        The weights of the training rows.
    has_explicit_weights : bool
        Whether those are `background_weight`, and not `sample_weight`.
    """

    option: Any
    fixed_rows: Table | None = None
    weights: Floats | None = None
    has_explicit_weights: bool = False

    @property
    def has_user_rows(self) -> bool:
        return not np.isscalar(self.option)

    def with_explicit_weights(self, background_weight: Any, row_count: int) -> Self:
        """Return the request with `background_weight`, if that is not None."""
        if background_weight is None:
            return self
        if self.fixed_rows is not None:
            raise ValueError(
                "background_weight weights the rows of X, but the background is given rows, or "
                f"an empty text, of shape {self.fixed_rows.shape}. Use background_weight=None, or "
                "background='all'."
            )
        weights = check_row_weights(background_weight, "background_weight", row_count)
        return replace(self, weights=weights, has_explicit_weights=True)

    def describe_population(self, training: Background) -> str:
        """Return the name of the rows that the background represents."""
        if self.fixed_rows is not None:
            return "given" if self.has_user_rows else "empty text"
        return "weighted training" if np.ptp(training.weights) else "training"


@dataclass(frozen=True, eq=False)
class BackgroundSelector:
    """Selects background rows from the training set.

    `needs_few_rows` is True if the method or the model cannot afford a sampled background.
    """

    member_set: MemberSet
    schema: InputSchema
    output: OutputSpec
    needs_few_rows: bool

    def select_background(
        self, request: BackgroundRequest, training: Background, rng: np.random.Generator
    ) -> tuple[Background, StratifiedSample | None]:
        """Return the background, and for "auto", how its rows were sampled."""
        if request.fixed_rows is not None:
            rows = request.fixed_rows
            return FixedBackground(rows.take(np.arange(len(rows)))), None  # a copy of the user's
        table = training.rows
        weighted_indices = np.flatnonzero(training.weights)
        if len(weighted_indices) < len(table):
            weights = training.weights[weighted_indices]
            training = FixedBackground(table.take(weighted_indices), weights)
        if request.option == "auto":
            return self._sample_training_rows(training, rng)
        if request.option == "mean":
            categorical_columns = self._find_categorical_columns(table)
            mean_row = compute_mean_row(training, self.schema.profile, categorical_columns)
            return FixedBackground(mean_row), None
        if request.option == "all" or request.option >= len(weighted_indices):
            return FixedBackground(table.take(weighted_indices), training.weights), None
        rows = select_representative_rows(
            training,
            self.schema.profile,
            request.option,
            rng,
            lambda candidates: self.member_set.predict_mean(candidates.native),
        )
        return FixedBackground(rows), None

    def _find_categorical_columns(self, table: Table) -> set[int]:
        key_columns = (
            find_lookup_columns(member, table) for member in self.member_set.representative_members
        )
        return find_categorical_columns(self.member_set.members, table).union(*key_columns)

    def _sample_training_rows(
        self, training: Background, rng: np.random.Generator
    ) -> tuple[Background, StratifiedSample]:
        # Without the columns that the model ignores, such as ids, more rows are duplicates.
        table = self.schema.ignored_columns.clear_values(training.rows)
        proxy_members = self.member_set.take_first_members(_N_PROXY_MEMBERS)
        target_index = self.output.target_index
        classes = slice(None) if target_index is None else [target_index]
        sample = sample_training_rows(
            training.with_rows(table),
            _SMALL_BACKGROUND_SIZE if self.needs_few_rows else self._compute_max_row_count(table),
            rng,
            lambda rows: proxy_members.predict_mean(rows.native, self.output.is_raw)[:, classes],
            self.schema.profile,
            is_uniform=self.needs_few_rows,
        )
        indices, weights = sample.selection
        background_type = (
            SampledBackground if len(indices) > MAX_FIXED_BACKGROUND_ROWS else FixedBackground
        )
        return background_type(table.take(indices), weights, rare_strata=sample.rare_strata), sample

    def _compute_max_row_count(self, table: Table) -> int:
        """Return how many rows fit in memory in every member's encoding."""
        members = self.member_set.explained_members
        member = members[-1]
        decomposition = member.adapter.decompose_model(member.model, self.output.is_raw)
        submodels = decomposition.submodels if decomposition else []
        steps = (*member.steps, *submodels[0].steps) if submodels else member.steps
        encoded = apply_steps(steps, table.take(slice(_WIDTH_SAMPLE_SIZE)).native)
        encoded_width = 1 if sparse.issparse(encoded) else np.prod(np.shape(encoded)[1:])
        model_count = len(members) * (1 + len(submodels))
        max_row_count = _MAX_ENCODED_ENTRIES // (model_count * (encoded_width + table.shape[1]))
        return int(np.clip(max_row_count, _SMALL_BACKGROUND_SIZE, _MAX_SAMPLED_ROWS))
