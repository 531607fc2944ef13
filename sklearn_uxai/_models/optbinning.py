"""The adapter for optbinning's `Scorecard`, a linear model of its binned columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from sklearn_uxai._models.representations.additive import AdditiveModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._models.scikit_learn.adapter import ScikitLearnAdapter
from sklearn_uxai._typing import Floats, Indices


class OptBinningAdapter(ScikitLearnAdapter):
    """optbinning's estimators. A scorecard of a classifier comes in a `TaggedClassifier`."""

    def uses_library_predict(self, model: Any) -> bool:
        return super().uses_library_predict(_remove_tag(model))

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        if is_classifier(model) or not _is_scorecard(model) or not self.uses_library_predict(model):
            return super().predict_raw(model, X)
        regressor = model.estimator_
        return self._get_adapter(regressor).predict_raw(regressor, _bind_binning(model)(X))

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> Representation | None:
        scorecard = _remove_tag(model)
        if not _is_scorecard(scorecard):
            return None
        adapter = self._get_adapter(scorecard.estimator_)
        if not adapter.uses_library_predict(scorecard.estimator_):
            return None
        bin_columns = _bind_binning(scorecard)
        linear_model = adapter.extract_representation(
            scorecard.estimator_, bin_columns(validation_rows), raw
        )
        if type(linear_model) is not LinearModel:
            return None
        names = scorecard.binning_process_.get_support(names=True)[linear_model.columns]
        return AdditiveModel(
            linear_model.coefficients,
            np.array([validation_rows.columns.get_loc(name) for name in names], np.intp),
            linear_model.link,
            linear_model.scale,
            evaluate_basis=partial(_select_binned_columns, bin_columns, linear_model.columns),
        )


def _remove_tag(model: Any) -> Any:
    return model.get_untagged_model() if hasattr(type(model), "get_untagged_model") else model


def _is_scorecard(model: Any) -> bool:
    return hasattr(model, "binning_process_")


def _bind_binning(scorecard: Any) -> Callable[[Any], Any]:
    """Return the function from a frame to the input of the scorecard's `estimator_`."""
    # Only these private attributes record the arguments that `fit` received.
    return partial(
        scorecard.binning_process_.transform,
        metric_special=scorecard._metric_special,
        metric_missing=scorecard._metric_missing,
    )


def _select_binned_columns(bin_columns: Callable[[Any], Any], columns: Indices, X: Any) -> Floats:
    return np.asarray(bin_columns(X), np.float64)[:, columns]
