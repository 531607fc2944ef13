"""Extracts a model through its adapter, and validates the result against its predictions."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import as_contiguous
from sklearn_uxai._compiled.links import (
    IDENTITY,
    LOGISTIC,
    LOGISTIC_TABLE,
    LOGISTIC_TWICE,
    NEGATIVE_EXPONENTIAL,
    NO_CURVE,
    TABLE,
    UNKNOWN,
    apply_link,
)
from sklearn_uxai._models.adapter import Wrapper, get_model_name
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.dense import DenseModel
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.scikit_learn.kernel_machines import PairwiseModel
from sklearn_uxai._models.survival import SurvivalOutput
from sklearn_uxai._typing import Floats, Indices

# The kernels add terms and subtract them again, so a larger term would leave errors above 1e-10 in
# a margin. `tests/test_model_quirks.py` checks the fallback on a model with diverged leaves.
MAX_TERM_MAGNITUDE = 1e6

# The tolerances below decide whether an extracted model is accepted, and which attributions are
# tied. `benchmarks/differential.py` checks the accepted models against enumeration.

# The rounding error of float32 outputs, as a fraction of their range.
_FLOAT32_RANGE_TOLERANCE = 1e-4
# The machine epsilon of float32, rounded up: the relative error of one operation.
_FLOAT32_EPSILON = 1.2e-7
# The rounding error of float64 outputs, as a fraction of their range.
_FLOAT64_RANGE_TOLERANCE = 1e-8
# The rounding error of float64 outputs, as a fraction of their magnitude.
_FLOAT64_MAGNITUDE_TOLERANCE = 1e-12
# The number of summed terms that is assumed for a model that is not made of trees.
_DEFAULT_TERM_COUNT = 100

RepresentationT_co = TypeVar("RepresentationT_co", bound=Representation, covariant=True)
ScalarOrArrayT = TypeVar("ScalarOrArrayT", float, Floats)


class ExtractionError(ValueError):
    """No extractor reproduces the model's predictions."""


@dataclass(frozen=True, eq=False)
class ExtractedModel(Generic[RepresentationT_co]):
    """One output of a model, as `link(scale * sums + intercept)`.

    A target is an index into the model's `classes_`. A regressor's target is 1, so that a single
    margin always belongs to target 1, and its negation to target 0.
    """

    representation: RepresentationT_co
    link: int
    scale: float
    intercept: Floats
    dtype: np.dtype[Any]  # of the original model's outputs
    curve: Floats = field(default_factory=lambda: NO_CURVE)
    offset: float = 0.0  # added after the link, where it changes no attribution
    is_wrapped: bool = False

    @property
    def n_margins(self) -> int:
        """The number of margins for each row."""
        return len(self.intercept)

    def compute_rounding_error(
        self, output_range: ScalarOrArrayT, magnitude: float
    ) -> ScalarOrArrayT:
        """Return the largest absolute error that the model's rounding can explain."""
        n_terms = _DEFAULT_TERM_COUNT
        if isinstance(self.representation, TreeModel):
            n_terms = len(self.representation.trees.outputs)
        return compute_rounding_error(self.dtype, output_range, magnitude, n_terms)

    def compute_margins(self, encoded: Floats) -> Floats:
        """Return the input of the link, as (n_margins, n_rows)."""
        return self.scale * self.representation.compute_sums(encoded) + self.intercept[:, None]

    def get_target_margin(self, target: int) -> tuple[int, float]:
        """Return the index and the sign of a target's margin."""
        if self.n_margins > 1:
            return target, 1.0
        return 0, (1.0 if target else -1.0)

    def predict_outputs(self, encoded: NDArray[Any], targets: Indices) -> Floats:
        """Return the outputs for (row, output) targets."""
        return self.apply_link_to_margins(self.compute_margins(encoded), targets)

    def predict_classes(self, encoded: NDArray[Any], class_columns: Indices) -> Floats:
        """Return the (row, class) outputs for the same `class_columns` in every row."""
        margins = as_contiguous(self.compute_margins(encoded))
        outputs = np.empty((len(class_columns), margins.shape[1]))
        targets = class_columns.tolist() if len(class_columns) > 1 else [1]
        for target, out in zip(targets, outputs, strict=True):
            apply_link(self.link, self.curve, target, margins.ravel(), *margins.shape, out)
        return outputs.T + self.offset

    def apply_link_to_margins(self, margins: Floats, targets: Indices) -> Floats:
        """Return the outputs for (row, output) targets, given (n_margins, n_rows) margins."""
        outputs = np.empty(targets.shape)
        for target, row_indices, output_index in split_targets(targets):
            row_margins = as_contiguous(margins[:, row_indices])
            n_margins, n_rows = row_margins.shape
            link_outputs = np.empty(n_rows)
            apply_link(
                self.link, self.curve, target, row_margins.ravel(), n_margins, n_rows, link_outputs
            )
            outputs[row_indices, output_index] = link_outputs + self.offset
        return outputs


def split_targets(targets: Indices) -> Iterator[tuple[int, slice | Indices, int]]:
    """Yield each target in a (row, output) array, with its row indices and its output index."""
    for output_index, row_targets in enumerate(targets.T):
        if len(row_targets) == 1 or (row_targets == row_targets[0]).all():
            yield int(row_targets[0]), slice(None), output_index
        else:
            for target in np.unique(row_targets):
                yield int(target), np.flatnonzero(row_targets == target), output_index


def compute_rounding_error(
    dtype: np.dtype[Any], output_range: ScalarOrArrayT, magnitude: float, n_terms: int = 1
) -> ScalarOrArrayT:
    """Return the largest absolute error that rounding can explain in outputs of type `dtype`.

    An error is judged relative to `output_range`, however far the outputs are from zero. Their
    `magnitude` contributes only its last digits, which each of `n_terms` additions may round.
    """
    if dtype == np.float32:
        relative_error = _FLOAT32_EPSILON * (8 + 2 * np.sqrt(n_terms))
        return _FLOAT32_RANGE_TOLERANCE * output_range + relative_error * magnitude
    return _FLOAT64_RANGE_TOLERANCE * output_range + _FLOAT64_MAGNITUDE_TOLERANCE * magnitude


def are_outputs_close(expected: NDArray[Any], actual: NDArray[Any]) -> bool:
    """Return whether two predictions of the same rows differ by at most float32 rounding error."""
    output_range = float(np.ptp(expected))
    if expected.shape[1] > 1:  # probabilities are judged relative to their full range
        output_range = max(output_range, 1.0)
    magnitude_error = compute_rounding_error(expected.dtype, 0, np.abs(expected).max())
    tolerance = _FLOAT32_RANGE_TOLERANCE * output_range + magnitude_error
    return expected.shape == actual.shape and bool(np.abs(expected - actual).max() <= tolerance)


def extract_model(
    model: Any,
    validation_rows: Any,
    expected: NDArray[Any],
    raw: bool,
    survival: SurvivalOutput | None = None,
) -> ExtractedModel[Representation]:
    """Extract a model, and raise unless it gives the `expected` outputs on `validation_rows`."""
    model_name = get_model_name(model)
    adapter = get_adapter(model)
    representation = None
    try:
        is_extractable = adapter.uses_library_predict(model)
        if is_extractable and survival:
            representation = adapter.extract_survival(model, survival.time)
        elif is_extractable:
            representation = adapter.extract_representation(model, validation_rows, raw)
        if representation is not None:
            sums = representation.compute_sums(representation.encode_input(validation_rows))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        # Extractors depend on private attributes, which any release of a library may change.
        raise ExtractionError(f"{model_name} could not be extracted ({error})") from error
    if not is_extractable:
        raise ExtractionError(f"{model_name} has a custom prediction method")

    if representation is None:
        wrapper = survival.unwrap_model(model) if survival else adapter.unwrap_model(model, raw)
        if wrapper is None:
            raise ExtractionError(f"{model_name} has no extractor")
        extracted = _extract_wrapped_model(wrapper, validation_rows, expected.dtype)
        margins = extracted.compute_margins(extracted.representation.encode_input(validation_rows))
        _check_predictions(extracted, margins, expected, model_name)
        return extracted

    link = IDENTITY if raw else representation.link
    scale = 1.0 if raw else representation.scale
    n_margins = len(sums)
    n_classes = expected.shape[1]
    if link == UNKNOWN:
        raise ExtractionError(f"{model_name} has an unknown link from margins to predictions")
    if n_margins not in (1, n_classes):
        raise ExtractionError(f"{model_name} has {n_margins} margins for {n_classes} classes")
    if link != IDENTITY:
        _check_leaf_magnitudes(representation, model_name)
    intercept = np.zeros(n_margins)
    # These sums include the intercept, and an isolation forest has none.
    if not isinstance(representation, DenseModel | PairwiseModel) and link != NEGATIVE_EXPONENTIAL:
        expected_margins = expected
        if link != IDENTITY:
            expected_margins = scale * adapter.predict_outputs(model, validation_rows, raw=True)
        intercept = np.median(expected_margins.T[-n_margins:] - scale * sums, axis=1)
    extracted = ExtractedModel(representation, link, scale, intercept, expected.dtype)
    _check_predictions(extracted, scale * sums + intercept[:, None], expected, model_name)
    return extracted


def _extract_wrapped_model(
    wrapper: Wrapper, validation_rows: Any, dtype: np.dtype[Any]
) -> ExtractedModel[Representation]:
    """Extract a wrapper's inner model, and compose the wrapper's function with its link."""
    inner_model = wrapper.inner_model
    inner_name = get_model_name(inner_model)
    inner_outputs = get_adapter(inner_model).predict_outputs(
        inner_model, validation_rows, wrapper.is_inner_raw
    )
    inner = extract_model(inner_model, validation_rows, inner_outputs, wrapper.is_inner_raw)
    if (
        inner.n_margins == 2
        and isinstance(inner.representation, TreeModel)
        and inner.representation.values.shape[1] == 2
    ):
        # A binary forest's leaves hold both classes' probabilities. Keep the positive class's.
        positive_values = as_contiguous(inner.representation.values[:, 1:])
        representation = replace(inner.representation, values=positive_values)
        inner = replace(inner, representation=representation, intercept=inner.intercept[1:])
    # The less precise dtype determines the rounding error.
    composed = replace(inner, dtype=min(dtype, inner.dtype), is_wrapped=True)
    if inner.n_margins == 1 and inner.link == IDENTITY:
        if wrapper.link != IDENTITY:
            _check_leaf_magnitudes(inner.representation, inner_name)
        return replace(
            composed,
            link=wrapper.link,
            curve=wrapper.curve,
            scale=wrapper.scale * inner.scale,
            intercept=wrapper.scale * inner.intercept + wrapper.shift,
            offset=wrapper.offset,
        )
    if inner.link == LOGISTIC and wrapper.link == LOGISTIC:
        curve = np.array([wrapper.scale, wrapper.shift])
        return replace(composed, link=LOGISTIC_TWICE, curve=curve)
    if inner.link == LOGISTIC and wrapper.link == TABLE:
        return replace(composed, link=LOGISTIC_TABLE, curve=wrapper.curve)
    raise ExtractionError(f"{inner_name} has a link that cannot be composed with its wrapper's")


def _check_leaf_magnitudes(representation: Representation, model_name: str) -> None:
    """Raise if trees have leaves too large for their margins to go through a link accurately."""
    if (
        isinstance(representation, TreeModel)
        and representation.max_abs_leaf_value > MAX_TERM_MAGNITUDE
    ):
        raise ExtractionError(
            f"{model_name} has a leaf of magnitude {representation.max_abs_leaf_value:.2g}, above "
            f"the limit of {MAX_TERM_MAGNITUDE:.2g} for a model with a link (its training may have "
            "diverged)"
        )


def _check_predictions(
    extracted: ExtractedModel[Representation],
    margins: Floats,
    expected: NDArray[Any],
    model_name: str,
) -> None:
    """Raise unless the link maps `margins` to the `expected` outputs, up to rounding error."""
    n_classes = expected.shape[1]
    class_indices = np.arange(n_classes) if n_classes > 1 else np.ones(1, np.intp)
    targets = np.broadcast_to(class_indices, expected.shape)
    absolute_errors = np.abs(extracted.apply_link_to_margins(margins, targets) - expected)
    magnitude = np.abs(expected).max()
    output_ranges = np.ptp(expected, axis=0)
    # A constant output, such as that of a single row, is judged relative to its magnitude.
    output_ranges = np.where(output_ranges != 0, output_ranges, magnitude)
    tolerances = extracted.compute_rounding_error(output_ranges, magnitude)
    if not (absolute_errors <= tolerances).all():
        raise ExtractionError(
            f"the model extracted from {model_name} differs from its predictions by "
            f"{absolute_errors.max():.2g}"
        )
