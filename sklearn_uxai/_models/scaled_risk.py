"""Puts the risk score of a survival forest that was fitted on a subsample on a full fit's scale.

That score is a cumulative hazard summed over the training set's event times, so it grows with their
number.
"""

from typing import Any, Self

from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin

from sklearn_uxai._compiled.links import IDENTITY
from sklearn_uxai._models.adapter import Adapter, Wrapper
from sklearn_uxai._models.output_type import SurvivalScale
from sklearn_uxai._models.pipelines import replace_final_model
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._typing import Floats


class ScaledRiskModel(RegressorMixin, BaseEstimator):
    """A fitted survival tree or forest, whose `predict` is multiplied by `factor`."""

    def __init__(self, estimator: Any, factor: float) -> None:
        self.estimator = estimator
        self.factor = factor

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        self.estimator.fit(X, y, **fit_params)
        return self

    def predict(self, X: Any) -> Floats:
        return self.factor * self.estimator.predict(X)

    def predict_survival_function(self, X: Any, return_array: bool = False) -> Any:
        return self.estimator.predict_survival_function(X, return_array=return_array)

    @property
    def unique_times_(self) -> Floats:
        return self.estimator.unique_times_

    def __sklearn_is_fitted__(self) -> bool:
        return True


def scale_risk_scores(model: Any, factor: float) -> Any:
    """Return a fitted survival forest, or a Pipeline or search of one, with a scaled risk."""

    def wrap_final_model(final_model: Any) -> Any:
        if hasattr(final_model, "best_estimator_"):
            return replace_final_model(final_model.best_estimator_, wrap_final_model)
        return ScaledRiskModel(final_model, factor)

    return replace_final_model(model, wrap_final_model)


class ScaledRiskAdapter(Adapter):
    """Adapts a `ScaledRiskModel` by delegating to its forest's adapter."""

    def __init__(self, inner_adapter: Adapter) -> None:
        self._inner_adapter = inner_adapter

    def get_survival_scale(self, model: Any) -> SurvivalScale:
        return SurvivalScale.RISK_SCORE

    def predict(self, model: Any, X: Any) -> NDArray[Any]:
        return model.factor * self._inner_adapter.predict(model.estimator, X)

    def predict_survival(self, model: Any, X: Any, time: float) -> Floats:
        return self._inner_adapter.predict_survival(model.estimator, X, time)

    def uses_library_predict(self, model: Any) -> bool:
        return self._inner_adapter.uses_library_predict(model.estimator)

    def unwrap_model(self, model: Any, raw: bool) -> Wrapper:
        return Wrapper(model.estimator, is_inner_raw=False, link=IDENTITY, scale=model.factor)

    def extract_survival(self, model: Any, time: float) -> Representation | None:
        return self._inner_adapter.extract_survival(model.estimator, time)
