"""The base class of the estimators that explain a model: fitting, prediction and pickling."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Generic, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import (
    BaseEstimator,
    MetaEstimatorMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
    is_classifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_scalar, get_tags
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from sklearn_uxai._engine.batch_arrays import ArraysT
from sklearn_uxai._engine.description import Description, describe_method
from sklearn_uxai._engine.engine import Engine, Method
from sklearn_uxai._engine.executor import ExecutionOptions, OtherSolverT, SolverT
from sklearn_uxai._engine.schema import InputLayout
from sklearn_uxai._engine.serialization import deserialize_state, serialize_state
from sklearn_uxai._engine.state import FittedModels, FittedState
from sklearn_uxai._engine.task import BaseTask, ResultT
from sklearn_uxai._ensemble.fit_params import (
    create_fit_router,
    get_sample_weights,
    resolve_weight_aliases,
)
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._estimators.predictive_score import compute_d2_log_loss
from sklearn_uxai._estimators.validation import conform_rows, validate_rows
from sklearn_uxai._fitting.background import BackgroundRequest, check_background
from sklearn_uxai._fitting.layouts import split_layout
from sklearn_uxai._fitting.model_resolution import (
    create_ensemble,
    is_frozen,
    needs_targets,
    resolve_models,
)
from sklearn_uxai._fitting.models import fit_models
from sklearn_uxai._fitting.options import FitOptions, TrainingData
from sklearn_uxai._fitting.pipeline import fit_state
from sklearn_uxai._fitting.retraining import check_retraining_options
from sklearn_uxai._fitting.schema import create_schema
from sklearn_uxai._fitting.torch_interface import flatten_modules
from sklearn_uxai._models.output_type import OutputType
from sklearn_uxai._models.outputs import check_predicts_mean, find_output_type, has_probabilities
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.retrain_function import RetrainFunction
from sklearn_uxai._models.survival import compute_somers_d
from sklearn_uxai._models.training import AdapterCloneMixin
from sklearn_uxai._persistence.frames import pack_frame, trim_categories, unpack_frame
from sklearn_uxai._persistence.versioned_state import VersionedStateMixin
from sklearn_uxai._results.attributions import Attributions
from sklearn_uxai._results.ranking import Ranking
from sklearn_uxai._runtime.parallel import limit_blas_threads
from sklearn_uxai._runtime.randomness import draw_seed
from sklearn_uxai._runtime.validation import check_block_size, check_choice, restore_on_failure
from sklearn_uxai._statistics.members import renormalize_probabilities
from sklearn_uxai._summaries.json_values import to_json_value
from sklearn_uxai._tables import Table, copy_if_mutable
from sklearn_uxai._typing import Floats

# Caps `background_`, in which rare rows would otherwise repeat the common ones without bound.
_MAX_REPEATED_BACKGROUND_ROWS = 4096
# Two disjoint pairs are the fewest retrained models from which a variance can be estimated.
_MIN_RETRAINS = 4
# Shared by every error about a model that `score` does not support.
_SCORE_REMEDY = (
    "Use attributions.stability, or make_explanation_scorer([scorer, 'stability']) with a scorer "
    "that suits the model."
)


def _has_probabilities(explainer: "BaseExplainingEstimator[Any]") -> bool:
    if hasattr(explainer, "estimator_"):
        models = FittedModels(explainer.estimator_).models
    else:
        models = resolve_models(explainer.estimator, explainer.n_jobs)
    return all(map(has_probabilities, models))


class BaseExplainingEstimator(
    VersionedStateMixin,
    AdapterCloneMixin,
    MetaEstimatorMixin,
    TransformerMixin,
    BaseEstimator,
    Generic[SolverT],
    ABC,
):
    """Fits a model and builds its engine. Subclasses supply the method, and run tasks."""

    __metadata_request__fit: ClassVar = {
        "groups": True,
        "sample_weight": True,
        "background_weight": True,
    }

    estimator: Any
    n_retrains: int
    retrain: Callable[..., Any] | None
    retrained: Any
    block_size: int | str
    group_by: Any
    output: str
    target: Any
    time: float | None
    background: Any
    feature_groups: Any
    feature_names: Any
    progress: str | bool
    n_jobs: int | None
    random_state: Any

    def _check_options(self) -> None:
        check_choice(self.output, "output", ("auto", "raw"))
        check_choice(self.progress, "progress", ("auto", True, False))
        check_background(self.background)
        check_block_size(self.block_size)
        check_scalar(self.n_retrains, "n_retrains", Integral, min_val=0)
        if 0 < self.n_retrains < _MIN_RETRAINS:
            raise ValueError(
                f"n_retrains must be 0 or at least {_MIN_RETRAINS} to estimate a variance, "
                f"got n_retrains={self.n_retrains}."
            )
        check_retraining_options(self.n_retrains, self.retrain, self.retrained)

    def __sklearn_clone__(self) -> Self:
        """Share `retrained` with the clone, since a clone of those models would not be fitted."""
        stripped_estimator = object.__new__(type(self))
        stripped_estimator.__dict__.update(vars(self), retrained=None)
        cloned_estimator = super(BaseExplainingEstimator, stripped_estimator).__sklearn_clone__()
        cloned_estimator.retrained = self.retrained
        return cloned_estimator

    def fit(
        self, X: Any, y: Any = None, *, background_weight: Any = None, **fit_params: Any
    ) -> Self:
        """Fit a clone of the model, unless it is frozen, and select the background.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
            The training rows.
        y : array-like of shape (n_samples,), default=None
            The targets. A frozen model needs none, unless it is to be retrained.
        background_weight : array-like of shape (n_samples,), default=None
            The rows' weights in the background. By default ``sample_weight``, even for a frozen
            model, unless ``y`` shows that it only upweights the rarer classes: like
            ``class_weight``, such weights leave the background unweighted.
        **fit_params : dict
            Passed to the model's ``fit``: ``groups`` and ``sample_weight``, for example.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_options()
        with restore_on_failure(self), limit_blas_threads(is_single_threaded=False):
            layout, estimator = split_layout(self.estimator, X, y, fit_params)
            data = TrainingData(layout.as_table(X), y, fit_params)
            validate_data(self, data.table.native, skip_check_array=True)
            schema, self.feature_groups_ = create_schema(
                data.table, layout, self.feature_names, self.feature_groups
            )
            method = self._create_method(schema.n_features)
            request = self._create_background_request(layout, estimator, data, background_weight)
            options = self._create_fit_options()
            estimator, options = flatten_modules(estimator, layout, data.table, options)
            models = fit_models(self, estimator, data, options)
            state, game = fit_state(models, schema, data, request, options, method.requirements)
            engine = Engine(self._extend_state(state, models, data.table), models, method, game)
            engine.get_executor()  # raises if the method does not suit the models
            self._set_fitted_attributes(engine)
        return self

    @abstractmethod
    def _create_method(self, n_features: int) -> Method[SolverT]:
        """Check and copy the parameters of the method, so that they take effect only in `fit`."""

    @abstractmethod
    def _restore_method(self, stored: dict[str, Any]) -> Method[SolverT]:
        """Return the method of an unpickled estimator, given what `_serialize_method` stored."""

    def _serialize_method(self) -> dict[str, Any]:
        """Return whatever `_restore_method` needs besides the public attributes."""
        return {}

    def _extend_state(self, state: FittedState, models: FittedModels, table: Table) -> FittedState:
        """Return `state` with any statistics of the training rows that the subclass needs."""
        return state

    def _create_fit_options(self) -> FitOptions:
        return FitOptions(
            seed=draw_seed(self.random_state),
            output=self.output,
            target=self.target,
            time=self.time,
            n_retrains=self.n_retrains,
            retrain=self.retrain,
            retrained=self.retrained,
            block_size=self.block_size,
            group_by=self.group_by,
            n_jobs=self.n_jobs,
        )

    def _create_background_request(
        self, layout: InputLayout, estimator: Any, data: TrainingData, background_weight: Any
    ) -> BackgroundRequest:
        fixed_rows = None
        if not np.isscalar(self.background):
            fixed_rows = conform_rows(self, self.background, layout, data.table, "background")
        elif layout.vectorizer is not None and self.background == "auto":
            fixed_rows = layout.as_table([""])
        weights = get_sample_weights(
            resolve_weight_aliases(estimator, data.fit_params), len(data.table)
        )
        request = BackgroundRequest(self.background, fixed_rows, weights)
        return request.with_explicit_weights(background_weight, len(data.table))

    def _set_fitted_attributes(self, engine: Engine[SolverT]) -> None:
        member_set = engine.member_set
        self._engine = engine
        self.estimator_, self.retrained_ = engine.models
        self.vectorizer_ = engine.state.schema.layout.vectorizer
        self.seed_ = engine.state.seed
        self.block_size_ = member_set.ensemble.block_size if member_set.ensemble else 1
        self.__dict__.pop("classes_", None)  # from an earlier fit
        if member_set.classes is not None:
            self.classes_ = member_set.classes

    def __uxai_engine__(self) -> Engine[SolverT]:
        """Return the engine, or raise if the estimator is not fitted."""
        if not self.__sklearn_is_fitted__():  # `check_is_fitted` first builds the tags, slowly
            check_is_fitted(self)
        return self._engine

    def __uxai_members__(self) -> MemberSet:
        """Return the fitted members, for `MemberSet.from_model`."""
        return self.__uxai_engine__().member_set

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if engine := state.pop("_engine", None):
            ignored_columns = engine.state.schema.ignored_columns.indices
            state["background"] = trim_categories(state["background"], ignored_columns)
            state["_fitted_state"] = serialize_state(engine.state)
            state["_fitted_method"] = self._serialize_method()
        return {name: pack_frame(value) for name, value in state.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: unpack_frame(value) for name, value in state.items()})
        attributes = self.__dict__
        if "_fitted_state" in attributes:
            self._engine = Engine(
                deserialize_state(attributes.pop("_fitted_state"), self.vectorizer_),
                FittedModels(self.estimator_, self.retrained_),
                self._restore_method(attributes.pop("_fitted_method")),
            )

    def _validate_rows_to_explain(self, X: Any, array_count: int) -> Table:
        """Check the rows, and that `array_count` (row, feature) arrays fit in memory."""
        engine = self.__uxai_engine__()
        engine.check_target()
        rows = validate_rows(self, engine, X)
        self._check_size(len(rows), array_count)
        return rows

    def _check_size(self, row_count: int, array_count: int) -> None:
        self._engine.check_result_size(row_count, array_count)

    def _run_task(
        self, task: BaseTask[SolverT, OtherSolverT, ArraysT, ResultT], rows: Table
    ) -> ResultT:
        return task.run(self._engine, rows, ExecutionOptions(self.n_jobs, self.progress))

    @abstractmethod
    def _explain_rows(self, rows: Table) -> Attributions | Ranking:
        """Do the work of `explain`, for rows that have been validated."""

    def _explain_no_rows(self, X: Any) -> Any:
        """Return the result for an empty `X`, with the shapes and dtypes of any other result."""
        engine = self.__uxai_engine__()
        engine.check_target()
        result = self._explain_rows(engine.state.background.rows.take(slice(1)))[:0]
        return replace(result, index=X.index if hasattr(X, "iloc") else np.arange(0))

    def explain_record(self, record: Any) -> dict[str, Any]:
        """Explain one record, such as the body of a request.

        Parameters
        ----------
        record : mapping or pandas.Series
            A value for each column in ``fit``, or None where it is missing. The values get the
            training dtypes, and a time may be an ISO 8601 string. An array's columns are named by
            ``feature_names``, or else "x0", "x1" and so on.

        Returns
        -------
        dict
            The numbers that ``explain`` gives for that row, in the types of strict JSON, with None
            for NaN. It holds ``prediction``, ``base_value``, ``target``, ``output``, ``over`` and
            the row's flags, and either ``features`` by name or a ranker's ``ranking``.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from sklearn_uxai import ExplanationUncertainty
        >>> explainer = ExplanationUncertainty([LinearRegression()], feature_names=["age"])
        >>> explainer = explainer.fit([[20], [30], [40]], [2, 3, 4])
        >>> round(explainer.explain_record({"age": 40})["features"]["age"]["value"], 2)
        1.0
        """
        engine = self.__uxai_engine__()
        engine.check_target()
        row = engine.record_reader.read_record(record)
        try:
            result = self._explain_rows(row)
        except ValueError as error:
            if not (novel_keys := engine.record_reader.find_novel_keys(row)):
                raise
            raise ValueError(
                f"The model rejected record, whose values for {novel_keys} are unlike any in fit: "
                f"{error}"
            ) from error
        return to_json_value(result.__uxai_record__())

    @property
    def background_(self) -> Any:
        """The background's rows, repeated by their weights so that all count equally."""
        if not self.__sklearn_is_fitted__():
            raise AttributeError(f"This {type(self).__name__} has no background_ before fit.")
        background = self._engine.state.background
        if not np.ptp(background.weights):
            return background.rows.native
        row_count = round(min(1 / background.weights.min(), _MAX_REPEATED_BACKGROUND_ROWS))
        indices = background.take_unweighted_indices(max(len(background), row_count))
        return background.rows.take(indices).native

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_engine")

    def describe(self, X: Any = None) -> Description:
        """Report the method in use, what prevents a faster one, and the time per row.

        It explains a few rows to measure these, which takes a few seconds.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame, default=None
            Rows like those to be explained. By default, the background's.

        Returns
        -------
        Description
            Print it, or read its attributes.
        """
        engine = self.__uxai_engine__()
        rows = engine.state.background.rows if X is None else validate_rows(self, engine, X)
        return describe_method(engine.game, rows, lambda sample: self._explain_rows(sample).method)

    def _can_delegate_prediction(self) -> bool:
        """Return whether `estimator_` can be called directly. A bare network accepts no frames."""
        if isinstance(self.estimator_, list):
            return False
        model = split_pipeline(self.estimator_)[1]
        returns_margins = is_classifier(model) and find_output_type(model) is OutputType.SCORE
        return not get_adapter(model).is_network and not returns_margins

    @limit_blas_threads(is_single_threaded=False)
    def _delegate_prediction(self, method_name: str, rows: Any) -> NDArray[Any]:
        return getattr(self.estimator_, method_name)(copy_if_mutable(rows))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the model's predictions. A list of models is averaged.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        engine = self.__uxai_engine__()
        rows = validate_rows(self, engine, X).native
        if self._can_delegate_prediction():
            return self._delegate_prediction("predict", rows)
        member_set = MemberSet.from_model(self.estimator_)
        return member_set.with_outputs(replace(engine.state.output, survival_outputs=())).predict(
            rows
        )

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Floats:
        """Return the model's probabilities. A list of models is averaged.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """
        rows = validate_rows(self, self.__uxai_engine__(), X).native
        if self._can_delegate_prediction():
            return self._delegate_prediction("predict_proba", rows)
        return renormalize_probabilities(MemberSet.from_model(self.estimator_).predict_mean(rows))

    def _compute_predictive_score(self, X: Any, y: Any, sample_weight: Any) -> float:
        """Return D² log loss or R², or Somers' D for a survival model."""
        engine = self.__uxai_engine__()
        if scale := engine.member_set.survival_scale:
            return compute_somers_d(scale, y, self.predict(X), sample_weight)
        if not hasattr(self, "classes_"):
            n_outputs = engine.state.output.n_outputs
            for member in engine.member_set.representative_members:
                check_predicts_mean(member.model, "score", _SCORE_REMEDY)
            y_column_count = np.prod(np.shape(y)[1:], dtype=int)
            if y_column_count != n_outputs:
                raise ValueError(
                    f"score needs one output for each column of y, but the model has "
                    f"{n_outputs} and y has {y_column_count}. {_SCORE_REMEDY}"
                )
            predict = self.predict_proba if engine.member_set.is_multilabel else self.predict
            return r2_score(y, predict(X), sample_weight=sample_weight)
        if not _has_probabilities(self):
            raise ValueError(
                "score needs probabilities, but estimator has no predict_proba that "
                f"returns them. {_SCORE_REMEDY}"
            )
        return compute_d2_log_loss(y, self.predict_proba(X), self.classes_, sample_weight)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of the columns that ``transform`` returns.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the input columns, if ``fit`` saw none.

        Returns
        -------
        ndarray of shape (n_features,)
            The names of the groups, and of the columns outside them.
        """
        schema = self.__uxai_engine__().state.schema
        if schema.has_custom_names:
            return schema.feature_names.copy()
        columns = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        names = columns[np.unique(schema.column_to_feature, return_index=True)[1]]
        is_group = np.isin(schema.feature_names, [str(name) for name in self.feature_groups_])
        return np.where(is_group, schema.feature_names, names)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return how ``fit`` routes metadata to the model.

        Returns
        -------
        MetadataRouter
            The routing.
        """
        models = resolve_models(self.estimator, self.n_jobs)
        if self.retrain is not None:
            models = [RetrainFunction(self.retrain, has_classes=False, total_weight=1.0)]
        elif self.n_retrains:
            is_wrapped = isinstance(self.estimator, FrozenEstimator)
            models = [create_ensemble(self.estimator.estimator if is_wrapped else self.estimator)]
        return create_fit_router(
            self, **{f"estimator_{i}": model for i, model in enumerate(models)}
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        try:
            models = resolve_models(self.estimator, self.n_jobs)
        except TypeError:  # fit reports it
            return tags
        per_model_tags = list(map(get_tags, models))
        model_tags = per_model_tags[0]
        if not is_frozen(models[0]):  # a FrozenEstimator already returns a copy
            model_tags = deepcopy(model_tags)
        tags.estimator_type = model_tags.estimator_type
        tags.input_tags = model_tags.input_tags
        tags.classifier_tags = model_tags.classifier_tags
        tags.regressor_tags = model_tags.regressor_tags
        n_retrains = self.n_retrains if self.retrained is None else 0
        tags.target_tags.required = needs_targets(models, n_retrains)
        tags.target_tags.positive_only = model_tags.target_tags.positive_only
        tags.input_tags.allow_nan = all(x.input_tags.allow_nan for x in per_model_tags)
        tags.input_tags.sparse = all(x.input_tags.sparse for x in per_model_tags)
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = False
        if tags.regressor_tags:  # `score` is not R² alone
            tags.regressor_tags.poor_score = True
        return tags
