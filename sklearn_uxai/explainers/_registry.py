"""Resolves the `explainer` parameter."""

from typing import Any

from sklearn_uxai.explainers import (
    ExactShapley,
    IntegratedGradients,
    KernelShap,
    Lime,
    SamplingShapley,
    Shapley,
    SmoothGrad,
    TreeShap,
)
from sklearn_uxai.explainers._base import Explainer
from sklearn_uxai.explainers._custom import SupportsBind, UserExplainerAdapter

# The names that `explainer` accepts. Each stands for a class with its default parameters.
_EXPLAINER_TYPES: dict[str, type[Explainer]] = {
    "shapley": Shapley,
    "exact": ExactShapley,
    "sampling": SamplingShapley,
    "kernel": KernelShap,
    "tree": TreeShap,
    "integrated_gradients": IntegratedGradients,
    "smoothgrad": SmoothGrad,
    "lime": Lime,
}


def resolve_explainer(explainer: Any) -> Explainer | SupportsBind:
    """Return the explainer for a name, or validate an explainer object and return it."""
    if isinstance(explainer, str) and explainer in _EXPLAINER_TYPES:
        return _EXPLAINER_TYPES[explainer]()
    if isinstance(explainer, Explainer | SupportsBind) and not isinstance(explainer, type):
        return explainer
    raise ValueError(
        f"explainer must be one of {list(_EXPLAINER_TYPES)} or an explainer object, "
        f"got explainer={explainer!r}."
    )


def as_explainer(explainer: Explainer | SupportsBind) -> Explainer:
    """Give a user-defined explainer, which has only `bind`, the interface of the built-in ones."""
    return explainer if isinstance(explainer, Explainer) else UserExplainerAdapter(explainer)
