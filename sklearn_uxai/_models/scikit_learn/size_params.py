"""The hyperparameters of scikit-learn's models whose effect depends on the number of rows.

A model that averages its loss over rows, as Lasso and the generalized linear models do, has none.
"""

from numbers import Integral
from typing import Any

from sklearn import ensemble, linear_model, naive_bayes, svm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import TargetEncoder

from sklearn_uxai._models.size_params import (
    INVERSE_PENALTY,
    PENALTY,
    ROW_COUNT,
    SizeParam,
    SubsampleFractions,
)

# What `batch_size="auto"` means in a multilayer perceptron with at least this many rows.
_AUTO_BATCH_SIZE = 200

_SIZE_PARAMS: dict[tuple[type, ...], dict[str, SizeParam]] = {
    (linear_model.LogisticRegression, svm.LinearSVC, svm.LinearSVR, svm.NuSVR, svm.SVC, svm.SVR): {
        "C": INVERSE_PENALTY
    },
    (
        GaussianProcessRegressor,
        KernelRidge,
        MLPClassifier,
        MLPRegressor,
        linear_model.HuberRegressor,
        linear_model.Ridge,
        linear_model.RidgeClassifier,
        naive_bayes.BernoulliNB,
        naive_bayes.CategoricalNB,
        naive_bayes.ComplementNB,
        naive_bayes.MultinomialNB,
    ): {"alpha": PENALTY},
    (linear_model.RidgeClassifierCV, linear_model.RidgeCV): {"alphas": PENALTY},
    (linear_model.LogisticRegressionCV,): {"Cs": INVERSE_PENALTY},
    (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor): {
        "l2_regularization": PENALTY
    },
    (TargetEncoder,): {"smooth": PENALTY},
}


def _has_fixed_sample_size(model: Any) -> bool:
    return isinstance(getattr(model, "max_samples", None), Integral)


def has_size_params(model: Any) -> bool:
    """Return whether the parameters of `model` may be rescaled.

    The neighbors of a locally linear embedding must outnumber its components, whatever the rows.
    """
    return not (_has_fixed_sample_size(model) or isinstance(model, LocallyLinearEmbedding))


def get_submodel_fractions(model: Any, fractions: SubsampleFractions) -> SubsampleFractions:
    """Return the fractions that nested estimators see, when `model` gets `fractions`."""
    if _has_fixed_sample_size(model):
        return SubsampleFractions(rows=1.0, weight=1.0)
    if isinstance(model, ensemble.AdaBoostClassifier):  # its weights always sum to 1
        return fractions._replace(weight=1.0)
    return fractions


def get_size_params(model: Any) -> dict[str, SizeParam]:
    """Return the size-dependent parameters that are particular to the class of `model`."""
    size_params: dict[str, SizeParam] = {}
    for classes, class_params in _SIZE_PARAMS.items():
        if isinstance(model, classes):
            size_params |= class_params
    if isinstance(getattr(model, "Cs", None), Integral):  # the size of a grid, and not its values
        size_params.pop("Cs", None)
    if getattr(model, "penalty", "l2") is None:
        size_params.pop("C", None)
    if isinstance(model, MLPClassifier | MLPRegressor) and model.solver != "lbfgs":
        # An epoch then has as many steps as in a full fit.
        size_params["batch_size"] = ROW_COUNT
    return size_params


def resolve_size_defaults(model: Any, reference_model: Any) -> dict[str, Any]:
    """Return the values that "auto" parameters took in `reference_model`, a fit on all rows."""
    if hasattr(reference_model, "do_early_stopping_"):
        return {"early_stopping": bool(reference_model.do_early_stopping_)}
    if isinstance(model, MLPClassifier | MLPRegressor) and hasattr(reference_model, "t_"):
        rows_per_epoch = reference_model.t_ // max(reference_model.n_iter_, 1)
        if model.batch_size == "auto" and rows_per_epoch:
            return {"batch_size": int(min(_AUTO_BATCH_SIZE, rows_per_epoch))}
    return {}
