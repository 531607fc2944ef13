"""Detects that a frozen model was changed after `fit`."""

import pickle
from functools import partial
from io import BytesIO
from operator import is_
from typing import Any, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._game.encoding import create_validation_rows
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.member import Member
from sklearn_uxai._models.extraction import are_outputs_close
from sklearn_uxai._models.introspection import (
    has_custom_code,
    has_frozen_model,
    is_estimator,
    iter_nested_params,
)
from sklearn_uxai._runtime.parallel import get_openmp_pools, raise_if_interrupted

# The same message serves other predictions, an exception, and a replaced submodel.
_MODEL_CHANGED_MESSAGE = (
    "The frozen model in estimator has been refitted or changed since fit was called, or its "
    "predictions are random. Call fit again."
)
# Refitting a search or an ensemble puts new objects in these attributes. The members still refer
# to the old objects, so their predictions do not show the change.
_SUBMODEL_ATTRIBUTES = ("steps", "best_estimator_", "estimator_", "estimators_")
# Holds the fitted model of LightGBM and XGBoost, whose public fitted attributes are properties.
_BOOSTER_ATTRIBUTE = "_Booster"


def _get_submodels(estimator: Any, attribute: str) -> list[Any]:
    value = vars(estimator).get(attribute)
    return list(value) if isinstance(value, list) else [value if is_estimator(value) else None]


def _select_attributes(estimator: Any, is_fitted_only: bool) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(estimator).items()
        if not is_fitted_only or name.endswith("_") or name == _BOOSTER_ATTRIBUTE
    }


class AttributeSnapshot:
    """The objects in the attributes of some estimators, of which any refit replaces some."""

    def __init__(self, estimators: list[Any], is_fitted_only: bool = False) -> None:
        """If `is_fitted_only`, omit parameters and private caches, which may change harmlessly."""
        self._entries = [
            (estimator, _select_attributes(estimator, is_fitted_only)) for estimator in estimators
        ]

    @classmethod
    def from_loaded_models(cls, models: list[Any]) -> Self:
        """Return the snapshot that replaces a fingerprint, from unpickling to first use."""
        frozen_models = [x for x in models if has_frozen_model(x) and not has_custom_code(x)]
        estimators = list(filter(is_estimator, iter_nested_params(frozen_models)))
        return cls(estimators, is_fitted_only=True)

    def is_current(self) -> bool:
        """Return whether every attribute still holds the same object."""
        return all(
            all(map(is_, map(vars(estimator).get, attributes), attributes.values()))
            for estimator, attributes in self._entries
        )

    def has_new_attributes(self) -> bool:
        """Return whether an estimator has more attributes than were recorded, such as a method."""
        return any(len(vars(estimator)) > len(stored) for estimator, stored in self._entries)

    def check_current(self) -> None:
        """Raise if an attribute was replaced."""
        if not self.is_current():
            raise ValueError(_MODEL_CHANGED_MESSAGE)


def _read_fitted_bytes(member: Member) -> bytes | None:
    return None if member.steps else member.adapter.read_fitted_bytes(member.model)


class _StepPickler(pickle.Pickler):
    """Omits the model inside a feature selector, which may be large."""

    def reducer_override(self, value: Any) -> Any:
        is_model = is_estimator(value) and not hasattr(value, "transform")
        return (tuple, ()) if is_model else NotImplemented


def _compute_step_checksum(steps: list[Any]) -> float:
    """Return a checksum of the pickled `steps`, or if that fails NaN, which equals nothing."""
    if not steps:
        return 0
    buffer = BytesIO()
    try:
        _StepPickler(buffer).dump(steps)
    except (AttributeError, TypeError, pickle.PicklingError):
        return np.nan
    return crc32(buffer.getbuffer())


class ModelFingerprint:
    """The predictions and submodels of a frozen model, which the user can still modify."""

    def __init__(self, models: list[Any], member_count: int, game: Game) -> None:
        """Record `models`, and the predictions of the first `member_count` members."""
        rows = create_validation_rows(game.background.rows, game.column_to_feature, game.n_features)
        self._members = game.members[:member_count]
        self._predict_functions = [
            partial(x.predict_rows, rows, game.output.is_raw) for x in self._members
        ]
        extracted_models = [x for x in game.extracted_models[:member_count] if x]
        if game.verified_inputs and not any(member.steps for member in self._members):
            # The game has called these members on the same rows.
            outputs = zip(game.validation_outputs, extracted_models, strict=False)
            self._expected_outputs = [x.astype(extracted.dtype) for x, extracted in outputs]
        else:
            self._expected_outputs = self._predict_validation_rows()
        estimators = list(filter(is_estimator, iter_nested_params(models)))
        self._expected_submodels = [
            (estimator, attribute, _get_submodels(estimator, attribute))
            for estimator in estimators
            for attribute in _SUBMODEL_ATTRIBUTES
            if attribute in vars(estimator)
        ]
        self._snapshot = AttributeSnapshot(estimators)
        # An edited step would give a member and its extracted model the same, wrong input.
        self._steps = [step for x in self._members for step in x.steps if game.verified_inputs]
        self._step_checksum = _compute_step_checksum(self._steps)
        member_bytes = map(_read_fitted_bytes, self._members if game.verified_inputs else [])
        self._fitted_bytes = {i: x for i, x in enumerate(member_bytes) if x is not None}

    def _predict_validation_rows(self) -> list[NDArray[Any]]:
        # How ties between nearest neighbours are broken can depend on the number of threads.
        with get_openmp_pools().limit(limits=1):
            outputs = []
            for predict in self._predict_functions:
                raise_if_interrupted()
                outputs.append(predict())
            return outputs

    def find_unedited_members(self) -> list[int]:
        """Return the indices of the members whose fitted arrays are known to be unchanged."""
        return [
            i for i, x in self._fitted_bytes.items() if _read_fitted_bytes(self._members[i]) == x
        ]

    def may_have_changed(self, unedited_members: list[int]) -> bool:
        """Return whether an attribute, a step or a fitted array differs, without a prediction."""
        return not (
            len(unedited_members) == len(self._fitted_bytes)
            and self._snapshot.is_current()
            and not self._snapshot.has_new_attributes()
            and _compute_step_checksum(self._steps) == self._step_checksum
        )

    def check_unchanged(self) -> None:
        """Raise unless the model has the same submodel objects and predictions as before."""
        try:
            outputs = self._predict_validation_rows()
            has_same_outputs = all(map(are_outputs_close, self._expected_outputs, outputs))
        except Exception as error:  # the model no longer accepts these columns
            raise ValueError(_MODEL_CHANGED_MESSAGE) from error
        if not has_same_outputs or any(
            _get_submodels(estimator, attribute) != expected
            for estimator, attribute, expected in self._expected_submodels
        ):
            raise ValueError(_MODEL_CHANGED_MESSAGE)
