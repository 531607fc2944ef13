"""Checks that two models' attributions are comparable, and aligns their features."""

from __future__ import annotations

import reprlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._statistics.comparison import FitVariation
from sklearn_uxai._summaries.inference import create_attribution_inference
from sklearn_uxai._summaries.subgroups import is_missing
from sklearn_uxai._typing import Floats, Mask

if TYPE_CHECKING:
    from sklearn_uxai._results.attributions import Attributions

# Checksums are means of numbers between 0 and 1, which the order of the rows rounds differently.
_CHECKSUM_TOLERANCE = 1e-6
# One model may have been given the rows as float32.
_FEATURE_VALUE_TOLERANCE = 1e-6
# Two pairs of members are the fewest whose deviations include two independent ones.
_MIN_MEMBERS = 4
# Shared by every error about the backgrounds.
_BACKGROUND_REMEDY = (
    "Fit both explainers with the same rows as background, such as 100 of X, and with the same "
    "columns in each feature group."
)


def check_comparable(result: Attributions, other: Attributions) -> None:
    """Raise unless both results explain the same rows and output, against the same background."""
    if not len(result) or len(result) != len(other):
        raise ValueError(
            f"compare needs the same rows in both results, and at least one, but they have "
            f"{len(result):,} and {len(other):,}. To compare two sets of rows, use detect_drift."
        )
    if result.output != other.output:
        raise ValueError(
            f"Both results must explain the same output, got output={result.output!r} and "
            f"other.output={other.output!r}."
        )
    if (is_different := result.target != other.target).any():
        i = is_different.argmax()
        raise ValueError(
            f"Both results must explain the same class, but for {is_different.sum():,} rows they "
            f"differ, such as target={result.target[i]} and other.target={other.target[i]}. Set "
            "the same target in both explainers."
        )
    names, indices, other_indices = np.intersect1d(
        result.feature_names, other.feature_names, return_indices=True
    )
    if not len(names):
        raise ValueError(
            f"The results share no feature: one has {reprlib.repr(result.feature_names.tolist())}, "
            f"and other has {reprlib.repr(other.feature_names.tolist())}."
        )
    _check_same_groups(result, other, names)
    for name, j, other_j in zip(names, indices, other_indices, strict=True):
        values, other_values = result.feature_values[:, j], other.feature_values[:, other_j]
        if result.population == "empty text":  # each vectorizer has its own term weights
            values, other_values = values != 0, other_values != 0
        _check_same_values(name, values, other_values)
    if result.is_group[indices].all() and not np.array_equal(result.index, other.index):
        raise ValueError("Both results must be for the same rows, but other has another index.")

    if result.background_checksums is None or other.background_checksums is None:
        raise ValueError(
            "The backgrounds cannot be checked, because an earlier release stored one of the "
            f"results or its explainer. {_BACKGROUND_REMEDY}"
        )
    is_different = mark_different_checksums(
        result.background_checksums[indices], other.background_checksums[other_indices]
    )
    if is_different.any():
        raise ValueError(
            "Attributions are relative to the background, but the two backgrounds differ in "
            f"{reprlib.repr(names[is_different].tolist())}. {_BACKGROUND_REMEDY}"
        )


def _check_same_groups(result: Attributions, other: Attributions, shared_names: Any) -> None:
    """Raise if a group of one result may hold columns that the other has under other names."""
    for side, counterpart in ((result, other), (other, result)):
        group_names = np.setdiff1d(side.feature_names[side.is_group], shared_names)
        if len(group_names) and len(counterpart.feature_names) > len(shared_names):
            raise ValueError(
                f"Only one result has the feature groups {reprlib.repr(group_names.tolist())}, "
                "whose columns may be among the other's features. Set the same feature_groups in "
                "both explainers."
            )


def mark_different_checksums(checksums: Floats, other_checksums: Floats) -> Mask:
    """Mark the features whose backgrounds differ. An ignored column's NaN matches anything."""
    return np.abs(checksums - other_checksums) > _CHECKSUM_TOLERANCE


def _check_same_values(name: str, values: NDArray[Any], other_values: NDArray[Any]) -> None:
    """Raise if a feature's values differ. A group, or a column that a model ignores, has none."""
    numbers, other_numbers = _to_numbers(values), _to_numbers(other_values)
    if numbers is not None and other_numbers is not None:
        is_equal = np.isclose(numbers, other_numbers, _FEATURE_VALUE_TOLERANCE, 0, equal_nan=True)
    else:
        is_equal = _to_texts(values) == _to_texts(other_values)
    if is_equal.all() or _mark_missing(values).all() or _mark_missing(other_values).all():
        return
    i = is_equal.argmin()
    raise ValueError(
        f"Both results must be for the same rows in the same order, but {name!r} differs in "
        f"{np.count_nonzero(~is_equal):,} rows: in row {i} it is {values[i]}, and in other "
        f"{other_values[i]}."
    )


def _to_numbers(values: NDArray[Any]) -> NDArray[np.float64] | None:
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        return None


def _mark_missing(values: NDArray[Any]) -> Mask:
    return np.fromiter(map(is_missing, values), bool, len(values))


def _to_texts(values: NDArray[Any]) -> NDArray[np.object_]:
    return np.fromiter((None if is_missing(x) else str(x) for x in values), object, len(values))


def expand_features(array: NDArray[Any], result: Attributions, names: list[str]) -> NDArray[Any]:
    """Return a (..., feature) array of `result` with the features `names`. Absent ones are zero."""
    index_by_name = {name: j for j, name in enumerate(names)}
    expanded = np.zeros((*array.shape[:-1], len(names)), array.dtype)
    expanded[..., [index_by_name[name] for name in result.feature_names]] = array
    return expanded


def estimate_variations(
    result: Attributions, other: Attributions, names: list[str]
) -> list[FitVariation]:
    """Return each side's variation. A side without retrained models gets that of the other."""
    sources = [x for x in (result, other) if _has_retrained_models(x)]
    if not sources:
        raise ValueError(
            f"compare needs at least {_MIN_MEMBERS} models that were retrained on subsamples, to "
            "measure the variation of retraining, but neither result has them. Set n_retrains=30 "
            "in one of the explainers, or explain an ensemble whose max_samples is below 1."
        )
    variations = []
    for side, counterpart in ((result, other), (other, result)):
        source = side if _has_retrained_models(side) else sources[0]
        variation = FitVariation.from_inference(
            create_attribution_inference(source, "data"),
            is_single_fit=not _is_ensemble_mean(side),
            has_bias=_is_ensemble_mean(side) and not _is_ensemble_mean(counterpart),
        )
        deviations = variation.deviations
        if source is not side:  # the same members count once
            deviations = deviations[:0]
        degrees_of_freedom = variation.degrees_of_freedom * len(sources) / 2
        variations.append(
            FitVariation(
                expand_features(variation.variance, source, names),
                # An odd member is dropped, so that pairs stay aligned when sides are joined.
                expand_features(deviations[: len(deviations) // 2 * 2], source, names),
                degrees_of_freedom,
            )
        )
    return variations


def _has_retrained_models(result: Attributions) -> bool:
    design = result.retraining
    return design.max_inference_scope == "data" and len(design.weights) >= _MIN_MEMBERS


def _is_ensemble_mean(result: Attributions) -> bool:
    return _has_retrained_models(result) and not result.retraining.is_deployed
