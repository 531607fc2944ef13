"""Extracts support vector machines, kernel ridge and Gaussian processes with an RBF kernel."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC, SVR, NuSVC, NuSVR

from sklearn_uxai._compiled.links import IDENTITY
from sklearn_uxai._models.representations.rbf import RBFModel
from sklearn_uxai._tables.profile import get_all_columns
from sklearn_uxai._typing import Floats


@dataclass(frozen=True, eq=False)
class PairwiseModel:
    """A multiclass SVM whose pairwise margins come from an `RBFModel`, with its voting kept."""

    family = "svm"
    is_faster_than_library = True
    link = IDENTITY
    scale = 1.0

    decision_function: Callable[[Floats], Floats]

    def encode_input(self, X: Any) -> Floats:
        """Return the input as (n_columns, n_rows)."""
        return get_all_columns(X)

    def compute_sums(self, encoded: Floats) -> Floats:
        """Return each class's margin, as (n_classes, n_rows)."""
        return self.decision_function(encoded.T).T


def extract_representation(model: Any, raw: bool) -> RBFModel | PairwiseModel | None:
    """Extract a kernel machine, or return None. libsvm's probabilities are not supported."""
    if isinstance(model, GaussianProcessRegressor):
        return _extract_gaussian_process(model)
    if isinstance(model, KernelRidge) and model.kernel == "rbf":
        gamma = 1 / model.n_features_in_ if model.gamma is None else model.gamma
        return _create_rbf_model(model.X_fit_, np.atleast_2d(model.dual_coef_.T), gamma)
    is_supported = isinstance(model, SVR | NuSVR) or (raw and isinstance(model, SVC | NuSVC))
    if not is_supported or model.kernel != "rbf":
        return None
    rbf_model = _create_rbf_model(model.support_vectors_, model.dual_coef_, model._gamma)
    if rbf_model is None or len(rbf_model.weights) == 1:
        return rbf_model
    patched_model = copy(model)
    patched_model._decision_function = partial(_compute_pairwise_margins, model, rbf_model)
    return PairwiseModel(patched_model.decision_function)


def _create_rbf_model(support_vectors: Any, weights: Any, gamma: float | Floats) -> RBFModel | None:
    if sparse.issparse(support_vectors) or len(support_vectors) == 0:
        return None
    return RBFModel.from_support_vectors(support_vectors, weights, gamma)


def _extract_gaussian_process(model: GaussianProcessRegressor) -> RBFModel | None:
    """Extract the mean, if the kernel is a multiple of one RBF, plus any constant or noise."""
    ignored_types = (kernels.ConstantKernel, kernels.WhiteKernel)
    terms = [x for x in _list_operands(model.kernel_, kernels.Sum) if type(x) not in ignored_types]
    factors = [x for term in terms for x in _list_operands(term, kernels.Product)]
    constants = [x.constant_value for x in factors if type(x) is kernels.ConstantKernel]
    rbf_factors = [x for x in factors if type(x) is kernels.RBF]  # Matern is a subclass
    if len(terms) != 1 or len(rbf_factors) != 1 or len(constants) != len(factors) - 1:
        return None
    weights = np.atleast_2d((np.prod(constants) * model.alpha_ * model._y_train_std).T)
    gamma = 0.5 / np.square(rbf_factors[0].length_scale)
    return _create_rbf_model(model.X_train_, weights, gamma)


def _list_operands(kernel: Any, operator: type[Any]) -> list[Any]:
    """Flatten a nested sum or product of kernels."""
    if not isinstance(kernel, operator):
        return [kernel]
    return _list_operands(kernel.k1, operator) + _list_operands(kernel.k2, operator)


def _compute_pairwise_margins(model: Any, rbf_model: RBFModel, X: Floats) -> Floats:
    """Return the margin of each pair of classes, as (n_rows, n_pairs).

    The support vectors are ordered by class, and each has a weight against every other class.
    """
    class_slices = [slice(start, end) for start, end in pairwise(np.cumsum([0, *model.n_support_]))]
    left_classes, right_classes = np.triu_indices(len(class_slices), 1)
    margins = []
    for similarities in rbf_model.iter_similarities(rbf_model.encode_input(X)):
        sums = np.array([rbf_model.weights[:, x] @ similarities[:, x].T for x in class_slices])
        margins.append(
            (sums[left_classes, right_classes - 1] + sums[right_classes, left_classes]).T
        )
    return np.concatenate(margins) + model.intercept_
