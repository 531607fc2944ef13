"""The cooperative game that explainers solve. `builder.py` constructs it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._background.base import (
    Background,
    BackgroundVariance,
    FixedBackground,
    WeightedIndices,
)
from sklearn_uxai._background.stratification import MAX_FIXED_BACKGROUND_ROWS, SystematicSampler
from sklearn_uxai._compiled.links import IDENTITY
from sklearn_uxai._game.encoding import Encoding
from sklearn_uxai._game.losses import Loss
from sklearn_uxai._game.member import Member
from sklearn_uxai._game.output import OutputSpec
from sklearn_uxai._game.verified_inputs import VerifiedInputs
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._statistics.members import MemberWeights
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.frequencies import ValueFrequencies
from sklearn_uxai._tables.points import as_points, as_rows
from sklearn_uxai._typing import Floats, Indices, Mask

# Enough pairs of background rows to estimate the cost of enumeration.
_COST_SAMPLE_SIZE = 100
# With fewer background rows, their differences do not predict those from an explained row.
_MIN_COST_SAMPLE_SIZE = 10
# Measuring each row's background variance takes more passes over a member's trees, so from this
# many members one represents them all.
_MIN_REPRESENTED_MEMBERS = 8

# Returns rows in the columns of an encoding.
EncodedRowGetter = Callable[[Encoding], Any]


class ExtractionFailure(NamedTuple):
    """Why a member is evaluated as a black box, as a clause of a message."""

    reason: str


# The failure of every member in the black-box game, which rows enter when verification fails.
PREDICTION_MISMATCH = ExtractionFailure("the extracted model does not match its predictions")


@dataclass(frozen=True, eq=False)
class Composite:
    """A member that was decomposed into submodels, which are the members of an inner game.

    Attributes
    ----------
    blender : Member or None
        Maps the concatenated outputs of the submodels to the member's. None for a weighted sum.
    constant : ndarray of shape (n_classes,)
        The intercept of a weighted sum.
    """

    game: "Game"
    blender: Member | None
    constant: Floats

    def get_submodel_targets(self, targets: Indices) -> Indices:
        """Return the (row, output) targets of the submodels that determine the member's."""
        if self.blender is None:
            return targets
        return np.tile(np.arange(self.game.base_values.shape[1]), (len(targets), 1))

    def combine_outputs(self, outputs: Floats, targets: Indices) -> Floats:
        """Return the member's outputs, given the submodels' as (submodel, row, output)."""
        if self.blender is None:
            return np.tensordot(self.game.weights, outputs, 1) + self.constant[targets]
        blended = self.blender.predict(np.concatenate(outputs, axis=1), self.game.output.is_raw)
        return np.take_along_axis(blended, targets, axis=1)


@dataclass(frozen=True, eq=False)
class PreparedMember:
    """A member, the encoding in which its rows are masked, and what was extracted from it."""

    member: Member
    encoding: Encoding
    extraction: ExtractedModel[Representation] | ExtractionFailure
    composite: Composite | None = None  # only where the extraction failed


@dataclass(frozen=True, eq=False)
class EvaluatedBackground:
    """A background, with the members' outputs on it as (member, row, class)."""

    background: Background
    outputs: Floats

    @cached_property
    def base_values(self) -> Floats:
        """The weighted mean outputs, as (member, class)."""
        return np.array([self.background.compute_mean(outputs) for outputs in self.outputs])

    @cached_property
    def output_range(self) -> Floats:
        """The minimum and the maximum output, as (2, member, class)."""
        return np.array([self.outputs.min(axis=1), self.outputs.max(axis=1)])

    @cached_property
    def output_magnitudes(self) -> Floats:
        """Each member's largest absolute output."""
        return np.abs(self.output_range).max(axis=(0, 2))


def group_by_encoding(
    encodings: Sequence[Encoding], member_indices: Iterable[int]
) -> dict[Encoding, list[int]]:
    """Group the members that can share their masked rows."""
    groups: dict[Encoding, list[int]] = {}
    for member_index in member_indices:
        groups.setdefault(encodings[member_index], []).append(member_index)
    return groups


def predict_encoded_rows(
    members: Sequence[Member],
    encodings: Sequence[Encoding],
    get_rows: EncodedRowGetter,
    is_raw: bool,
) -> list[NDArray[Any]]:
    """Return each member's outputs, running the remaining steps once for each encoding."""
    outputs: dict[int, NDArray[Any]] = {}
    for encoding, member_indices in group_by_encoding(encodings, range(len(members))).items():
        rows = apply_steps(encoding.remaining_steps, get_rows(encoding))
        outputs |= {i: members[i].predict(rows, is_raw) for i in member_indices}
    return [outputs[i] for i in range(len(members))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Game:
    """Members, the output to explain, a background, and the features that are the players.

    The value of a coalition of features, for a row, is the weighted mean output over masked rows:
    background rows whose entries for those features are replaced by the row's.

    Attributes
    ----------
    column_to_feature : ndarray of shape (n_columns,)
        The feature index of each input column.
    reference_rows : Table
        Rows that show how the columns vary: the background's, unless those are too few.
    seed : int
        The source of all of an explainer's random draws.
    tie_tolerance : float
        The difference below which two attributions are tied.
    validation_outputs : ndarray of shape (n_members, n_validation_rows, n_classes)
        The members' outputs on the masked rows with which extracted models were validated.
    value_frequencies : ValueFrequencies or None
        How common each value is in the training set, if the members have a reference model.
    n_population_rows : float
        The effective size of the training set, if the background is a sample of it.
    verified_inputs : VerifiedInputs or None
        Set if every member is extracted, and matches on the whole background. A batch then takes
        its outputs from the extracted models.
    cache_fraction : float
        The fraction of the backends' cache that this game may use: less than 1 for an inner game.
    loss : Loss or None
        If set, a masked row counts by its loss, and solvers take a `LossBatch`.
    """

    prepared_members: tuple[PreparedMember, ...]
    member_weights: MemberWeights
    evaluated_background: EvaluatedBackground
    output: OutputSpec
    column_to_feature: Indices
    reference_rows: Table
    seed: int
    tie_tolerance: float
    validation_outputs: Floats
    value_frequencies: ValueFrequencies | None = None
    n_population_rows: float = np.inf
    verified_inputs: VerifiedInputs | None = None
    cache_fraction: float = 1.0
    loss: Loss | None = None

    @cached_property
    def members(self) -> list[Member]:
        return [prepared.member for prepared in self.prepared_members]

    @cached_property
    def encodings(self) -> list[Encoding]:
        return [prepared.encoding for prepared in self.prepared_members]

    @cached_property
    def extracted_models(self) -> list[ExtractedModel[Representation] | None]:
        """Each member's extracted model, or None where the extraction failed."""
        extractions = (prepared.extraction for prepared in self.prepared_members)
        return [x if isinstance(x, ExtractedModel) else None for x in extractions]

    @cached_property
    def are_outputs_margins(self) -> bool:
        """Whether every member is extracted, and its output is its margin."""
        return all(x and x.link == IDENTITY for x in self.extracted_models)

    @cached_property
    def linear_members(self) -> frozenset[int]:
        """The indices of the members that were extracted as linear models."""
        models = enumerate(self.extracted_models)
        return frozenset(i for i, x in models if x and isinstance(x.representation, LinearModel))

    @cached_property
    def composites(self) -> dict[int, Composite]:
        """The decomposed members, by index."""
        return {i: x.composite for i, x in enumerate(self.prepared_members) if x.composite}

    @property
    def weights(self) -> Floats:
        """The members' weights in the mean."""
        return self.member_weights.for_mean

    @cached_property
    def measured_weights(self) -> Floats:
        """The members' weights in the values whose background variance is measured for each row."""
        if self.background.variance.selection_fraction is None:
            return np.zeros(self.n_members)
        if np.count_nonzero(self.weights) < _MIN_REPRESENTED_MEMBERS:
            return self.weights
        return (np.arange(self.n_members) == self.weights.argmax()).astype(np.float64)

    @property
    def background(self) -> Background:
        return self.evaluated_background.background

    @property
    def background_outputs(self) -> Floats:
        return self.evaluated_background.outputs

    @property
    def base_values(self) -> Floats:
        return self.evaluated_background.base_values

    @cached_property
    def n_members(self) -> int:
        return len(self.prepared_members)

    @property
    def n_explained_members(self) -> int:
        """The number of members without a trailing reference model, which changes no value."""
        return self.n_members - self.member_weights.has_trailing_reference

    @property
    def n_background(self) -> int:
        return len(self.background)

    @cached_property
    def n_features(self) -> int:
        return int(self.column_to_feature.max()) + 1

    @cached_property
    def group_mask(self) -> Mask:
        """Whether each feature has several columns."""
        return np.bincount(self.column_to_feature) > 1

    @cached_property
    def has_one_feature_per_column(self) -> bool:
        """Whether feature j is column j."""
        return np.array_equal(self.column_to_feature, np.arange(self.n_features))

    def as_black_box(self) -> Self:
        """Return the game in which members, and third-party encoders, get every masked row."""
        rows = self.background.rows
        replacements = {
            x: Encoding((), (*x.encoders, *x.remaining_steps), self.column_to_feature, rows)
            for x in self.encodings
            if x.has_third_party_encoders
        }
        prepared_members = tuple(
            PreparedMember(x.member, replacements.get(x.encoding, x.encoding), PREDICTION_MISMATCH)
            for x in self.prepared_members
        )
        return replace(self, prepared_members=prepared_members, verified_inputs=None)

    def select_member(self, member_index: int, seed: int) -> Self:
        """Return the game of a single member, with `seed` for its explainer."""
        member_slice = slice(member_index, member_index + 1)
        outputs = self.background_outputs[member_slice]
        return replace(
            self,
            prepared_members=self.prepared_members[member_slice],
            member_weights=MemberWeights(np.ones(1)),
            evaluated_background=EvaluatedBackground(self.background, outputs),
            validation_outputs=self.validation_outputs[member_slice],
            seed=seed,
            verified_inputs=None,
        )

    def with_background_variance(self, variance: BackgroundVariance) -> Self:
        """Return the game whose background has a measured variance."""
        background = self.background.with_variance(variance)
        evaluated = EvaluatedBackground(background, self.background_outputs)
        return replace(self, evaluated_background=evaluated)

    def with_background_subsample(self, subsample: WeightedIndices) -> Self:
        """Return the game whose fixed background is a subsample of this game's."""
        indices = subsample.rows
        encodings = self._replace_encoded_backgrounds(lambda x: x.background.take(indices))
        prepared_members = self._replace_members(
            encodings, lambda game: game.with_background_subsample(subsample)
        )
        background = FixedBackground(self.background.rows.take(indices), subsample.weights)
        evaluated = EvaluatedBackground(background, self.background_outputs[:, indices])
        return replace(self, prepared_members=prepared_members, evaluated_background=evaluated)

    def with_merged_features(self, feature_to_player: Indices) -> Self:
        """Return the game in which the features that map to one player are a single feature."""
        encodings = {
            x: replace(x, column_to_feature=feature_to_player[x.column_to_feature])
            for x in set(self.encodings)
        }
        prepared_members = self._replace_members(
            [encodings[x] for x in self.encodings],
            lambda game: game.with_merged_features(feature_to_player),
        )
        return replace(
            self,
            prepared_members=prepared_members,
            column_to_feature=feature_to_player[self.column_to_feature],
        )

    def _replace_members(
        self, encodings: list[Encoding], replace_inner_game: Callable[["Game"], "Game"]
    ) -> tuple[PreparedMember, ...]:
        """Return the members with other `encodings`, and each composite with another inner game."""
        prepared_members = []
        for prepared, encoding in zip(self.prepared_members, encodings, strict=True):
            composite = prepared.composite
            if composite:
                composite = replace(composite, game=replace_inner_game(composite.game))
            prepared_members.append(replace(prepared, encoding=encoding, composite=composite))
        return tuple(prepared_members)

    def with_background(self, rows: Table) -> Self:
        """Return the game with other background rows, keeping the extracted models."""
        return self._with_encoded_background(rows, lambda encoding: encoding.encode_rows(rows))

    def with_mean_background(self) -> Self:
        """Return the game against the mean of each encoded background, for masked rows."""

        def compute_mean_row(encoding: Encoding) -> Table:
            point = self.background.compute_mean(as_points(encoding.background))
            return as_table(as_rows(point[None], encoding.background))

        return self._with_encoded_background(self.background.rows.take(slice(1)), compute_mean_row)

    def _with_encoded_background(self, rows: Table, get_rows: Callable[[Encoding], Table]) -> Self:
        encodings = self._replace_encoded_backgrounds(get_rows)
        outputs = predict_encoded_rows(
            self.members, encodings, lambda x: x.background.native, self.output.is_raw
        )
        prepared_members = tuple(
            replace(prepared, encoding=encoding, composite=None)
            for prepared, encoding in zip(self.prepared_members, encodings, strict=True)
        )
        evaluated = EvaluatedBackground(FixedBackground(rows), np.array(outputs, np.float64))
        return replace(self, prepared_members=prepared_members, evaluated_background=evaluated)

    def _replace_encoded_backgrounds(self, get_rows: Callable[[Encoding], Table]) -> list[Encoding]:
        """Return each member's encoding with other rows. Shared encodings remain shared."""
        replacements = {x: replace(x, background=get_rows(x)) for x in set(self.encodings)}
        return [replacements[encoding] for encoding in self.encodings]

    @cached_property
    def background_sampler(self) -> SystematicSampler:
        """Draws stratified subsamples of the background, favouring rows with extreme outputs."""
        outputs = np.tensordot(self.weights, self.background_outputs, 1)
        if self.output.target_index is not None:
            outputs = outputs[:, [self.output.target_index]]
        return SystematicSampler(self.background.weights, outputs, self.background.rare_strata)

    def get_fast_extracted_model(self, member_index: int) -> ExtractedModel[Representation] | None:
        """Return a member's extracted model, if it predicts masked rows faster than the member."""
        extracted = self.extracted_models[member_index]
        return extracted if extracted and extracted.representation.is_faster_than_library else None

    def get_method_prefixes(self, member_index: int) -> set[str]:
        """Return the prefixes of the method names for a member that predicts masked rows."""
        if member_index in self.composites:
            inner_game = self.composites[member_index].game
            return set().union(*map(inner_game.get_method_prefixes, range(inner_game.n_members)))
        extracted = self.get_fast_extracted_model(member_index)
        return {f"{extracted.representation.family}_" if extracted else ""}

    def group_by_encoding(self, member_indices: Iterable[int]) -> dict[Encoding, list[int]]:
        """Group the members that can share their masked rows."""
        return group_by_encoding(self.encodings, member_indices)

    def predict(self, get_rows: EncodedRowGetter, is_raw: bool | None = None) -> Floats:
        """Return (member, row, class) outputs, on the game's scale unless `is_raw` is given."""
        is_raw = self.output.is_raw if is_raw is None else is_raw
        outputs = predict_encoded_rows(self.members, self.encodings, get_rows, is_raw)
        return np.array(outputs, np.float64)

    def predict_extracted(self, member_index: int, extracted_input: Any) -> Floats:
        """Return the (row, class) outputs of a member's extracted model."""
        extracted = cast(ExtractedModel, self.extracted_models[member_index])
        columns = self.members[member_index].class_columns
        return extracted.predict_classes(extracted_input, columns)

    @cached_property
    def linear_base_values(self) -> dict[int, Floats]:
        """Each class's mean output over the whole training set, for the members that are linear."""
        return {
            i: self.predict_extracted(i, mean_row[:, None])[0]
            for i, mean_row in (self.background.variance.linear_means or {}).items()
            if i < self.n_members and self.extracted_models[i]
        }

    def predict_target(self, rows: Table, target_index: int) -> Floats:
        """Return the (member, row) outputs of one target, for rows of the user's columns."""
        return self.predict(lambda encoding: encoding.encode_rows(rows).native)[:, :, target_index]

    def find_differences(self, left_keys: NDArray[np.int64], right_keys: NDArray[np.int64]) -> Mask:
        """Mark the features on which rows differ, given their broadcastable entry keys."""
        column_differs = left_keys != right_keys
        if self.n_features == len(self.column_to_feature):
            return column_differs
        order = np.argsort(self.column_to_feature, kind="stable")
        starts = np.searchsorted(self.column_to_feature[order], np.arange(self.n_features))
        return np.logical_or.reduceat(column_differs[..., order], starts, axis=-1)

    @cached_property
    def typical_differences(self) -> Mask:
        """The features on which pairs of background rows differ, which predicts costs."""
        if self.n_background < _MIN_COST_SAMPLE_SIZE:
            return np.ones((1, self.n_features), bool)
        keys = self.background.take_diverse_rows(_COST_SAMPLE_SIZE).compute_entry_keys()
        return self.find_differences(keys, np.roll(keys, len(keys) // 2, axis=0))

    @cached_property
    def dropped_columns(self) -> Indices:
        """The columns that reach no member's final model, such as those that a selector drops."""
        features = np.concatenate([x.column_to_feature for x in set(self.encodings)])
        return np.flatnonzero(~np.isin(self.column_to_feature, features))

    def look_up_frequencies(self, rows: Table) -> Floats:
        """Return the fraction of training rows that share each (row, feature) value.

        A group gets that of its rarest column. It is NaN where an attribution must be zero, as the
        model drops the feature or every background row has the same value.
        """
        frequencies = np.full((len(rows), self.n_features), np.nan)
        if self.value_frequencies is None:
            return frequencies
        column_frequencies = self.value_frequencies.look_up_rows(rows)
        column_frequencies[:, self.dropped_columns] = np.nan
        if self.n_background <= MAX_FIXED_BACKGROUND_ROWS:
            encode_table = self.value_frequencies.profile.encode_table
            background_codes = encode_table(self.background.rows)
            is_constant = (background_codes == background_codes[0]).all(axis=0)
            column_frequencies[is_constant & (encode_table(rows) == background_codes[0])] = np.nan
        np.fmin.at(frequencies.T, self.column_to_feature, column_frequencies.T)
        return frequencies

    @cached_property
    def entries_per_row(self) -> int:
        """The approximate number of floats that a batch holds for each of its rows."""
        encoded_entries = sum(encoding.entries_per_row for encoding in set(self.encodings))
        encoded_entries += sum(x.game.entries_per_row for x in self.composites.values())
        representations = (x.representation for x in self.extracted_models if x)
        # Trees densify the columns that they use, for one member at a time.
        dense_entries = (len(x.columns) for x in representations if isinstance(x, TreeModel))
        n_classes = self.background_outputs.shape[2]
        result_entries = (self.n_members + 4) * (self.n_features + n_classes)
        return encoded_entries + max(dense_entries, default=0) + result_entries
