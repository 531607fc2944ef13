"""Explainers: the attribution methods that the `explainer` parameter accepts."""

from sklearn_uxai.explainers._bridges import FromCaptum, FromShap
from sklearn_uxai.explainers._custom import MemberView
from sklearn_uxai.explainers._integrated import IntegratedGradients, SmoothGrad
from sklearn_uxai.explainers._lime import Lime
from sklearn_uxai.explainers._sampling import KernelShap, SamplingShapley
from sklearn_uxai.explainers._shapley import ExactShapley, Shapley, TreeShap

__all__ = [
    "ExactShapley",
    "FromCaptum",
    "FromShap",
    "IntegratedGradients",
    "KernelShap",
    "Lime",
    "MemberView",
    "SamplingShapley",
    "Shapley",
    "SmoothGrad",
    "TreeShap",
]
