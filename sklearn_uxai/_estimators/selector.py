"""Feature selection with a false discovery rate."""

import warnings
from copy import copy
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from narwhals.dependencies import is_into_dataframe
from numpy.typing import NDArray
from scipy.stats import false_discovery_control
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier, is_regressor
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, _safe_indexing, check_scalar, get_tags
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import check_is_fitted, validate_data

from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import ExecutionOptions
from sklearn_uxai._engine.schema import InputLayout
from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._ensemble.fit_params import (
    create_fit_router,
    get_sample_weights,
    resolve_weight_aliases,
    select_fit_params,
)
from sklearn_uxai._ensemble.sampling_units import find_real_rows
from sklearn_uxai._fitting.background import BackgroundRequest
from sklearn_uxai._fitting.model_resolution import create_ensemble
from sklearn_uxai._fitting.models import fit_models
from sklearn_uxai._fitting.options import FitOptions, TrainingData
from sklearn_uxai._fitting.pipeline import fit_state
from sklearn_uxai._fitting.schema import create_schema
from sklearn_uxai._fitting.texts import split_text_models
from sklearn_uxai._models.outputs import check_predicts_mean
from sklearn_uxai._models.survival import find_survival_scale
from sklearn_uxai._models.tagged_classifier import add_classifier_tag
from sklearn_uxai._models.training import AdapterCloneMixin
from sklearn_uxai._persistence.versioned_state import VersionedStateMixin
from sklearn_uxai._runtime.parallel import limit_blas_threads
from sklearn_uxai._runtime.randomness import draw_seed
from sklearn_uxai._runtime.validation import restore_on_failure
from sklearn_uxai._shapley.low_budget import LowBudgetSolver
from sklearn_uxai._tasks.selection import SelectionMethod, SelectionTask
from sklearn_uxai._typing import Floats, Mask

# The tests hold a covariance matrix of every column's additive terms.
_MAX_COLUMNS = 5000
# The tests average over rows, so few suffice; benchmarks/feature_selection.py checks the power.
_BACKGROUND_SIZE = 50
# Members come in disjoint pairs, so every row is then out of bag for at least two of them.
_MIN_ESTIMATORS = 4


class StableSelector(
    VersionedStateMixin, AdapterCloneMixin, SelectorMixin, MetaEstimatorMixin, BaseEstimator
):
    """Selects the features that help a model beyond the additive effects of the others.

    The model is retrained on halves of the rows. A feature is selected if its attribution, from
    the members for which a row is out of bag, predicts the residual that is left without it. The
    expected fraction of selected features that do not help is at most about ``fdr``.

    Parameters
    ----------
    estimator : estimator
        An unfitted classifier, regressor or survival model, or a Pipeline that ends in one. A
        regressor must predict the mean of y. If the Pipeline starts with a text vectorizer, terms
        are selected.
    fdr : float, default=0.1
        The false discovery rate, controlled by the Benjamini-Hochberg procedure.
    n_estimators : int, default=20
        The number of members.
    feature_groups : dict, "auto" or float, default=None
        Columns that are kept or dropped together, as for :class:`ExplanationUncertainty`. Near
        duplicates need this, since neither helps beyond the other.
    block_size : int or "auto", default="auto"
        The number of consecutive rows in a sampling unit, as for the ensembles.
    group_by : str or int, default=None
        The column or index level that holds groups of related rows.
    n_jobs : int, default=None
        The number of members to fit, and of batches to explain, in parallel.
    random_state : int, RandomState or Generator, default=None
        Fixes the halves, the draws, and any seed that the model lacks.

    Attributes
    ----------
    pvalues_ : ndarray of shape (n_columns,)
        One-sided p-values, not adjusted. A group's columns share one.
    feature_importances_ : ndarray of shape (n_columns,)
        As :meth:`Attributions.importance` gives them, on the raw scale where the model has
        one, and averaged over classes. A group's columns share one.
    feature_groups_ : dict
        The columns of each group.
    vectorizer_ : transformer or None
        For texts, the fitted vectorizer, whose terms are the columns.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_columns,)
        Their names, if they are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import StableSelector
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(300, 8))
    >>> y = X[:, 1] - X[:, 4] + rng.normal(size=300)
    >>> StableSelector(Ridge(), random_state=0).fit(X, y).get_support(indices=True)
    array([1, 4])
    """

    __metadata_request__fit: ClassVar = {"groups": True, "sample_weight": True}

    def __init__(
        self,
        estimator: Any,
        *,
        fdr: float = 0.1,
        n_estimators: int = 20,
        feature_groups: Any = None,
        block_size: int | str = "auto",
        group_by: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.fdr = fdr
        self.n_estimators = n_estimators
        self.feature_groups = feature_groups
        self.block_size = block_size
        self.group_by = group_by
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        """Retrain the model, and test each feature.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
            The rows, with at most 5,000 columns.
        y : array-like of shape (n_samples,)
            The targets.
        **fit_params : dict
            Passed to the members, as ``groups`` and ``sample_weight`` are. The tests use those
            two as well.

        Returns
        -------
        self
            The fitted selector.
        """
        check_scalar(self.fdr, "fdr", Real, min_val=0, max_val=1, include_boundaries="neither")
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=_MIN_ESTIMATORS)
        with restore_on_failure(self), limit_blas_threads(is_single_threaded=False):
            self.vectorizer_, (model,) = split_text_models([self.estimator], X, y, fit_params)
            table = InputLayout(vectorizer=self.vectorizer_).as_table(X)
            validate_data(self, table.native, skip_check_array=True)
            if table.shape[1] > _MAX_COLUMNS:
                raise ValueError(
                    f"StableSelector takes at most {_MAX_COLUMNS:,} columns, but X has "
                    f"{table.shape[1]:,}. Put a cheap filter that does not use y before it."
                )
            if y is None:
                raise ValueError(
                    "StableSelector requires y to be passed, but the target y is None."
                )
            y_shape = np.asarray(y).shape
            if max(y_shape[1:], default=1) > 1:
                raise ValueError(f"y must have one column, but has shape {y_shape}.")
            data = self._drop_synthetic_rows(TrainingData(table, y, fit_params))
            weights = get_sample_weights(
                resolve_weight_aliases(self.estimator, data.fit_params), len(data.table)
            )
            engine = self._fit_engine(model, data, weights)
            task = SelectionTask(engine, data.y, weights)
            pvalues, importances = task.run(engine, data.table, ExecutionOptions(self.n_jobs))
            column_to_feature = engine.state.schema.column_to_feature
            self.pvalues_ = pvalues[column_to_feature]
            self.feature_importances_ = importances[column_to_feature]
            self._adjusted_pvalues = false_discovery_control(pvalues)[column_to_feature]
        return self

    def _drop_synthetic_rows(self, data: TrainingData) -> TrainingData:
        """Keep only real rows. Interpolated ones vary less, so any column predicts their class."""
        row_count = len(data.table)
        labels = np.asarray(data.y).ravel()
        has_classes = is_classifier(self._create_ensemble(self.estimator))
        if not has_classes or self.block_size == 1 or labels.size != row_count:
            return data
        rows = find_real_rows(data.table, labels)
        if len(rows) == row_count:
            return data
        fit_params = select_fit_params(data.fit_params, rows, row_count)
        return TrainingData(data.table.take(rows), labels[rows], fit_params)

    def _fit_engine(
        self, model: Any, data: TrainingData, weights: Floats | None
    ) -> Engine[LowBudgetSolver]:
        ensemble = self._create_ensemble(model, block_size=self.block_size, group_by=self.group_by)
        layout = InputLayout(vectorizer=self.vectorizer_)
        schema, self.feature_groups_ = create_schema(
            data.table, layout, feature_names=None, feature_groups=self.feature_groups
        )
        has_probabilities = hasattr(self.estimator, "predict_proba")
        has_margin_only = hasattr(self.estimator, "decision_function") and not has_probabilities
        options = FitOptions(
            seed=draw_seed(draw_seed(self.random_state)),  # twice, as seeded results depend on it
            output="raw" if has_margin_only else "auto",
            n_jobs=self.n_jobs,
        )
        models = fit_models(self, ensemble, data, options)
        request = BackgroundRequest(_BACKGROUND_SIZE, weights=weights, has_explicit_weights=True)
        method = SelectionMethod()
        state, game = fit_state(models, schema, data, request, options, method.requirements)
        if not (state.output.has_classes or find_survival_scale(model)):
            _check_single_mean_output(game.members[0].model, state.output.n_outputs)
        return Engine(state, models, method, game)

    def _create_ensemble(self, model: Any, **options: Any) -> BaseUncertainEnsemble:
        is_model = hasattr(model, "get_params") and (
            is_classifier(add_classifier_tag(model))
            or is_regressor(model)
            or find_survival_scale(model)
        )
        if not is_model or isinstance(model, FrozenEstimator):
            raise TypeError(
                f"estimator must be a classifier or regressor that can be retrained, not {model!r}."
            )
        return create_ensemble(model, n_estimators=self.n_estimators, n_jobs=self.n_jobs, **options)

    def _get_support_mask(self) -> Mask:
        check_is_fitted(self)
        return self._adjusted_pvalues <= self.fdr

    def transform(self, X: Any) -> Any:
        """Return the selected columns. A frame stays a frame, with its dtypes.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
            The rows.

        Returns
        -------
        array, sparse matrix or data frame of shape (n_samples, n_selected)
            The columns.
        """
        check_is_fitted(self)
        if self.vectorizer_ is not None:
            X = InputLayout(vectorizer=self.vectorizer_).as_table(X).native
        if not is_into_dataframe(X):
            return super().transform(X)
        selected_indices = self.get_support(indices=True)
        validate_data(self, X, reset=False, skip_check_array=True)
        if not len(selected_indices):
            warnings.warn(
                f"No features were selected at fdr={self.fdr}. Increase fdr, or use more rows.",
                stacklevel=3,
            )
        return _safe_indexing(X, selected_indices, axis=1)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return how ``fit`` routes metadata to the model.

        Returns
        -------
        MetadataRouter
            The routing.
        """
        return create_fit_router(self, estimator_0=self._create_ensemble(self.estimator))

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of the selected columns, or the selected terms.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the input columns, if ``fit`` saw none.

        Returns
        -------
        ndarray of shape (n_selected,)
            The names.
        """
        check_is_fitted(self)
        if self.vectorizer_ is not None:
            input_features = self.vectorizer_.get_feature_names_out()
        return super().get_feature_names_out(input_features)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags = copy(get_tags(self.estimator).input_tags)
        return tags


def _check_single_mean_output(model: Any, n_outputs: int) -> None:
    remedy = "Select with a model of the mean, such as one with squared error as its loss."
    check_predicts_mean(model, "StableSelector", remedy)
    if n_outputs > 1:
        raise ValueError(
            f"StableSelector needs one output, the mean of y, but estimator has {n_outputs}. "
            f"{remedy}"
        )
