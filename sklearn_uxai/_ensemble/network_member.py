"""Makes a skorch net behave as a scikit-learn estimator: seeded, and accepting any table."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.training import clone_model
from sklearn_uxai._runtime.randomness import draw_seed


def adapt_network(estimator: Any) -> Any:
    """Wrap a skorch net, alone or as a Pipeline's last step. Return other models unchanged."""
    if isinstance(estimator, Pipeline):
        step_name, final_step = estimator.steps[-1]
        adapted_step = adapt_network(final_step)
        if adapted_step is final_step:
            return estimator
        return clone_model(estimator).set_params(**{step_name: adapted_step})
    return NetworkMember(estimator) if get_adapter(estimator).is_network else estimator


class NetworkMember(BaseEstimator):
    """A skorch net that is retrained from scratch with `random_state`. `net_` is the fitted net."""

    def __init__(self, net: Any, random_state: Any = None) -> None:
        self.net = net
        self.random_state = random_state

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        y = np.ravel(y)
        if is_classifier(self):
            self.classes_, y = np.unique(y, return_inverse=True)
        self.net_ = get_adapter(self.net).fit_clone(
            self.net, X, y, draw_seed(self.random_state), fit_params
        )
        return self

    @available_if(lambda self: is_classifier(self.net))
    def predict_proba(self, X: Any) -> NDArray[Any]:
        return get_adapter(self.net_).predict_outputs(self.net_, X)

    def predict(self, X: Any) -> NDArray[Any]:
        predictions = get_adapter(self.net_).predict_labels(self.net_, X)
        return self.classes_[predictions.astype(np.intp)] if is_classifier(self) else predictions

    def get_wrapped_model(self) -> Any:
        return self.net_

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.net)
