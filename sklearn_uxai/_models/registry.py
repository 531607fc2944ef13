"""Finds a model's adapter, without importing its library."""

from typing import Any

from sklearn_uxai._models.adapter import Adapter
from sklearn_uxai._models.catboost import CatBoostAdapter
from sklearn_uxai._models.fixed import FixedModel
from sklearn_uxai._models.interpret import InterpretAdapter
from sklearn_uxai._models.introspection import get_library_name
from sklearn_uxai._models.lightgbm import LightGBMAdapter
from sklearn_uxai._models.multilabel import MultiLabelAdapter, MultiLabelModel, get_label_models
from sklearn_uxai._models.optbinning import OptBinningAdapter
from sklearn_uxai._models.scaled_risk import ScaledRiskAdapter, ScaledRiskModel
from sklearn_uxai._models.scikit_learn.adapter import ScikitLearnAdapter
from sklearn_uxai._models.scikit_survival import ScikitSurvivalAdapter
from sklearn_uxai._models.skorch.adapter import SkorchAdapter, TorchAdapter
from sklearn_uxai._models.xgboost import XGBoostAdapter


def get_adapter(model: Any) -> Adapter:
    """Return the adapter of the library that a model's class inherits from."""
    if isinstance(model, FixedModel):
        return _ADAPTERS.get(model.library or "", Adapter())
    if isinstance(model, ScaledRiskModel):
        return ScaledRiskAdapter(get_adapter(model.estimator))
    if isinstance(model, MultiLabelModel):
        label_model, *_ = get_label_models(model.estimator) or [model.estimator]
        return MultiLabelAdapter(get_adapter(model.estimator), get_adapter(label_model))
    if hasattr(type(model), "get_untagged_model"):
        # Only this adapter accepts its library's models inside a `TaggedClassifier`.
        adapter = get_adapter(model.get_untagged_model())
        if isinstance(adapter, OptBinningAdapter):
            return adapter
    libraries = set(map(get_library_name, type(model).__mro__))
    return next((adapter for name, adapter in _ADAPTERS.items() if name in libraries), Adapter())


# The first match is used. scikit-learn is last, since the other libraries subclass its classes.
_ADAPTERS: dict[str, Adapter] = {
    "catboost": CatBoostAdapter(),
    "interpret": InterpretAdapter(get_adapter),
    "lightgbm": LightGBMAdapter(),
    "optbinning": OptBinningAdapter(get_adapter),
    "skorch": SkorchAdapter(),
    "sksurv": ScikitSurvivalAdapter(get_adapter),
    "torch": TorchAdapter(),
    "xgboost": XGBoostAdapter(),
    "sklearn": ScikitLearnAdapter(get_adapter),
}
# The arguments of `fit`, in any library, that add an offset to each row's margin.
OFFSET_NAMES = {adapter.offset_name for adapter in _ADAPTERS.values()} - {None}
