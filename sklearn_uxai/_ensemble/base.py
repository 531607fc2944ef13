"""The base class of the ensemble classifier and regressor."""

import warnings
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import NDArray
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import (
    Tags,
    _safe_indexing,
    check_consistent_length,
    check_scalar,
    get_tags,
)
from sklearn.utils.metadata_routing import MetadataRouter, process_routing
from sklearn.utils.validation import check_is_fitted, validate_data

from sklearn_uxai._ensemble.default_model import (
    adapt_default_model,
    check_default_classes,
    create_default_model,
)
from sklearn_uxai._ensemble.fit_params import (
    convert_to_class_codes,
    create_fit_router,
    get_query_ids,
    get_sample_weights,
    has_group_splitter,
    has_native_dataset,
    is_class_weighting,
    needs_class_codes,
    prefix_final_step_params,
)
from sklearn_uxai._ensemble.measurement import (
    TrainingSet,
    mark_out_of_bag_rows,
    summarize_resampling,
)
from sklearn_uxai._ensemble.member_fit import FittedMember, MemberFitter
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._ensemble.network_member import adapt_network
from sklearn_uxai._ensemble.reference import find_always_ignored_columns
from sklearn_uxai._ensemble.rescaling import (
    MemberTemplate,
    create_member_template,
    match_risk_scale,
)
from sklearn_uxai._ensemble.sampling_units import (
    find_sampling_units,
    get_groups,
)
from sklearn_uxai._ensemble.subsampling import Subsampler
from sklearn_uxai._ensemble.summary import EnsembleInfo, ResamplingSummary
from sklearn_uxai._ensemble.targets import check_target_values, read_survival_outcomes
from sklearn_uxai._game.member import Member
from sklearn_uxai._models.adapter import count_rows
from sklearn_uxai._models.model_types import has_numeric_output, is_unsupervised
from sklearn_uxai._models.multilabel import wrap_multilabel_model
from sklearn_uxai._models.outputs import (
    get_sorted_class_columns,
    predict_sorted_outputs,
    predict_sorted_votes,
)
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.size_params import SubsampleFractions
from sklearn_uxai._models.tagged_classifier import add_classifier_tag
from sklearn_uxai._models.training import AdapterCloneMixin, clone_model, has_validation_split
from sklearn_uxai._persistence.versioned_state import VersionedStateMixin
from sklearn_uxai._runtime.parallel import limit_blas_threads, run_tasks
from sklearn_uxai._runtime.randomness import draw_seed
from sklearn_uxai._runtime.validation import check_choice, restore_on_failure
from sklearn_uxai._statistics.members import compute_disagreement, compute_mean_prediction
from sklearn_uxai._statistics.survival import CoxLikelihood
from sklearn_uxai._statistics.thresholds import N_THRESHOLD_ROWS, OutlierThresholds
from sklearn_uxai._tables import as_table
from sklearn_uxai._typing import Floats, Indices

# A seed changes a convex fit only by its solver's tolerance, so members whose outputs differ by at
# most this fraction of their range are identical. tests/estimators/test_ensembles.py checks it.
_IDENTICAL_OUTPUT_TOLERANCE = 1e-4


class BaseUncertainEnsemble(
    VersionedStateMixin, AdapterCloneMixin, MetaEstimatorMixin, BaseEstimator
):
    """Retrains one model on subsamples, each with its own seed."""

    __metadata_request__fit: ClassVar = {"groups": True}

    # Set for a deployed model's retrained models: its outputs on fixed rows, which identify it.
    deployed_outputs_: Floats

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 30,
        max_samples: float = 0.5,
        bootstrap: bool = False,
        rescale_members: bool = True,
        block_size: int | str = "auto",
        group_by: Any = None,
        weighting: str = "uniform",
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.max_samples = max_samples
        self.bootstrap = bootstrap
        self.rescale_members = rescale_members
        self.block_size = block_size
        self.group_by = group_by
        self.weighting = weighting
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, groups: Any = None, **fit_params: Any) -> Self:
        """Fit the members, and the reference model.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            Any input that ``estimator`` accepts. Members receive it with its dtypes intact.
        y : array-like of shape (n_samples,)
            The targets.
        groups : array-like of shape (n_samples,), default=None
            Group labels. Subsamples contain whole groups, and ``max_samples`` counts groups.
        **fit_params : dict
            Passed to each member, restricted to its rows if there is an entry for each row.
            Without metadata routing, a name such as ``sample_weight`` that has no step
            prefix goes to a Pipeline's last step.

        Returns
        -------
        self
            The fitted ensemble.
        """
        return self.__uxai_fit__(X, y, {"groups": groups, **fit_params})

    def __uxai_fit__(
        self, X: Any, y: Any, fit_params: dict[str, Any], deployed_model: Any = None
    ) -> Self:
        """Do the work of `fit`. A `deployed_model` is the reference model, and is not stored."""
        fit_params = dict(fit_params)
        with restore_on_failure(self), limit_blas_threads(is_single_threaded=False):
            self._fit(X, y, fit_params.pop("groups", None), fit_params, deployed_model)
        return self

    def _fit(
        self, X: Any, y: Any, groups: Any, fit_params: dict[str, Any], deployed_model: Any
    ) -> None:
        estimator = self._validate_options()
        y = y.toarray() if sparse.issparse(y) else y
        if is_classifier(self) and self.estimator is not None and np.asarray(y).shape[1:] > (1,):
            estimator = wrap_multilabel_model(estimator)
        data = self._validate_training_data(estimator, X, y, groups, fit_params)
        subsampler = self._create_subsampler(estimator, data)
        fit_params = self._route_fit_params(estimator, data.groups, fit_params)

        seed = draw_seed(self.random_state)
        rng = np.random.default_rng(seed)
        validation_indices = rng.permutation(len(data.y))[:N_THRESHOLD_ROWS]
        fitter = self._create_fitter(estimator, data, fit_params, subsampler, validation_indices)
        n_jobs = self._get_fit_n_jobs(fitter.fit_params)
        self.reference_estimator_ = None
        self.__dict__.pop("deployed_outputs_", None)  # from an earlier fit
        if deployed_model is None and self._needs_reference(subsampler):
            (self.reference_estimator_,) = run_tasks(fitter.fit_reference, [seed], n_jobs)
        reference_model = self.reference_estimator_ if deployed_model is None else deployed_model
        fitter = self._adapt_to_reference(fitter, data, reference_model)
        member_seeds = subsampler.draw_member_seeds(self.n_estimators, rng)
        members = list(run_tasks(fitter, member_seeds, n_jobs))
        if self.rescale_members and reference_model is not None:
            members = match_risk_scale(members, reference_model, fitter.validation_rows)

        self.__dict__.pop("classes_", None)  # from an earlier fit
        if data.classes is not None:
            _check_class_count(members[0], data.classes)
            self.classes_ = data.classes
        self.estimators_ = [member.estimator for member in members]
        self.estimators_samples_ = [member.sample_indices for member in members]
        self.weights_ = self._compute_member_weights(members)
        thresholds = self._compute_thresholds(members, validation_indices)
        self.uncertainty_fence_ = thresholds.variance
        self.block_size_ = fitter.subsampler.units.block_size
        self._summary = summarize_resampling(
            data, fitter, members, validation_indices, thresholds.confidence
        )
        if subsampler.is_full_sample:
            self._warn_if_members_identical(members)

    def _needs_reference(self, subsampler: Subsampler) -> bool:
        if subsampler.is_full_sample:
            return False
        # Plain subsamples remain usable where a fit on all rows would be infeasible.
        return self.rescale_members or subsampler.fraction * self.n_estimators >= 1

    def _adapt_to_reference(
        self, fitter: MemberFitter, data: TrainingSet, reference_model: Any
    ) -> MemberFitter:
        """Return the members' fitter, given what a fit on all rows shows."""
        subsampler = fitter.subsampler
        if data.groups is None and len(
            columns := find_always_ignored_columns(reference_model, data.X)
        ):
            subsampler = self._create_subsampler(fitter.estimator, data, columns)
        template = MemberTemplate(fitter.estimator)
        if self.rescale_members and subsampler.fraction < 1:
            fractions = SubsampleFractions(subsampler.row_fraction, subsampler.fraction)
            template = create_member_template(
                fitter.estimator, reference_model, fractions, len(data.y)
            )
        elif self.estimator is None:
            default_model = clone_model(fitter.estimator)
            template = MemberTemplate(
                adapt_default_model(default_model, data.X, subsampler.fraction)
            )
        return replace(
            fitter.with_all_categories(self.reference_estimator_),
            estimator=template.model,
            repeat_count=template.repeat_count,
            subsampler=subsampler,
        )

    @property
    def _disagreement_outputs(self) -> slice:
        """The outputs on which the members' disagreement is measured."""
        return slice(None) if hasattr(self, "classes_") else slice(1)

    def _get_base_estimator(self) -> Any:
        if self.estimator is None:
            return create_default_model(is_classifier=is_classifier(self))
        return add_classifier_tag(self.estimator)

    def _validate_options(self) -> Any:
        """Validate the parameters that do not depend on the data, and return the base estimator."""
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=1)
        check_choice(self.bootstrap, "bootstrap", (False, True))
        check_choice(self.rescale_members, "rescale_members", (False, True))
        check_choice(self.weighting, "weighting", ("uniform", "oob"))
        estimator = self._get_base_estimator()
        estimator_type = get_tags(self).estimator_type
        if estimator_type == "classifier":
            is_valid_type = hasattr(estimator, "get_params") and is_classifier(estimator)
        else:
            is_valid_type = has_numeric_output(estimator)
        if not is_valid_type:
            raise TypeError(
                f"estimator must be a scikit-learn {estimator_type}, but is {self.estimator!r}."
            )
        if isinstance(estimator, FrozenEstimator):
            raise TypeError(
                f"estimator={self.estimator!r} is frozen, so it cannot be retrained. Pass it "
                "unfrozen."
            )
        if get_tags(estimator).input_tags.pairwise:
            raise ValueError(
                f"estimator={self.estimator!r} takes a precomputed kernel, whose rows cannot be "
                "subsampled."
            )
        return estimator

    def _validate_training_data(
        self, estimator: Any, X: Any, y: Any, groups: Any, fit_params: dict[str, Any]
    ) -> TrainingSet:
        X = self._validate_input(X, reset=True)
        if y is None and is_unsupervised(estimator):
            y = np.zeros(count_rows(X))
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        outcomes = None if is_classifier(self) else read_survival_outcomes(estimator, y)
        if outcomes and self.estimator is None:
            raise ValueError("y holds survival times, so estimator must be a survival model.")
        y, classes = (np.asarray(y), None) if outcomes else self._validate_targets(y)
        groups = get_groups(X, groups, self.group_by)
        if groups is None:
            groups = get_query_ids(fit_params)
        check_consistent_length(X, y, groups)
        if self.estimator is None and classes is not None:
            check_default_classes(X, y, classes)
        sample_weights = get_sample_weights(fit_params, len(y))
        if classes is not None and is_class_weighting(sample_weights, y):
            # Like `class_weight`, they do not describe how the rows were sampled.
            sample_weights = None
        is_multilabel = is_classifier(self) and classes is None
        return TrainingSet(X, y, classes, groups, sample_weights, outcomes, is_multilabel)

    def _validate_input(self, X: Any, *, reset: bool) -> Any:
        if sparse.issparse(X):
            X = X.tocsr()
        elif not hasattr(X, "shape") and not isinstance(X, list):
            X = np.asarray(X)
        # Other models may take texts or images, and so have no table to check.
        if self.estimator is None or (
            not reset and getattr(X, "ndim", 2) == 1 and hasattr(self, "n_features_in_")
        ):
            X = as_table(X).native
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _validate_targets(self, y: Any) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Return `y` as floats and None, or as class indices and the classes."""
        y = check_target_values(y, is_single_output=self.estimator is None)
        return self._encode_targets(y)

    def _encode_targets(self, y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any] | None]:
        return y.astype(np.float64), None

    def _create_subsampler(
        self, estimator: Any, data: TrainingSet, ignored_columns: Collection[int] = ()
    ) -> Subsampler:
        # Splitting frequency weights leaves too few rows out of bag to score a member on.
        weights = data.sample_weights if self.weighting == "uniform" else None
        if data.outcomes:
            first_output = CoxLikelihood(data.outcomes).compute_residuals(np.zeros(len(data.y)))
        else:
            first_output = data.y.reshape(len(data.y), -1)[:, 0]
        units = find_sampling_units(
            data.X, first_output, data.groups, self.block_size, weights, ignored_columns
        )
        subsampler = Subsampler(units, self.max_samples, self.bootstrap, data.class_codes)
        if self.bootstrap and self.rescale_members and has_validation_split(estimator):
            subsampler = subsampler.to_equivalent_subsampler()
        if subsampler.is_full_sample and self.weighting == "oob":
            raise ValueError(
                f"weighting='oob' needs out-of-bag rows, but max_samples={self.max_samples!r} "
                "leaves none. Lower max_samples."
            )
        return subsampler

    def _route_fit_params(
        self, estimator: Any, groups: Any, fit_params: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the arguments for the base estimator's `fit`, with `groups` if it uses them."""
        if get_config()["enable_metadata_routing"]:
            return process_routing(self, "fit", groups=groups, **fit_params).estimator.fit
        if groups is not None and has_group_splitter(estimator):
            return fit_params | {"groups": np.asarray(groups)}
        return fit_params

    def _create_fitter(
        self,
        estimator: Any,
        data: TrainingSet,
        fit_params: dict[str, Any],
        subsampler: Subsampler,
        validation_indices: Indices,
    ) -> MemberFitter:
        """Adapt the base estimator, its targets and `fit_params` to training on subsamples."""
        estimator = adapt_network(estimator)
        fit_params = prefix_final_step_params(estimator, fit_params)
        if self.estimator is None:
            estimator = adapt_default_model(estimator, data.X, fraction=1.0)
        y = data.y
        if data.classes is not None:
            # The labels inside a native dataset cannot be converted.
            if needs_class_codes(estimator) and not has_native_dataset(fit_params):
                estimator, fit_params = convert_to_class_codes(estimator, fit_params, data.classes)
            else:
                y = data.classes[y]
        return MemberFitter(
            estimator,
            data.X,
            y,
            fit_params,
            subsampler,
            validation_rows=_safe_indexing(data.X, validation_indices),
            is_scored_out_of_bag=self.weighting == "oob",
            is_parallel=effective_n_jobs(self._get_fit_n_jobs(fit_params)) > 1,
        )

    def _get_fit_n_jobs(self, fit_params: dict[str, Any]) -> int | None:
        """Return `n_jobs`, or 1 for a native dataset, which cannot be sent to another process."""
        return 1 if has_native_dataset(fit_params) else self.n_jobs

    def _compute_member_weights(self, members: list[FittedMember]) -> Floats:
        if self.weighting == "oob":
            scores = np.array([max(member.out_of_bag_score, 0) for member in members])
            positive_count = np.count_nonzero(scores)
            if positive_count >= min(2, len(members)):
                return scores / scores.sum()
            warnings.warn(
                f"With weighting='oob', only {positive_count} of {len(members)} members score "
                "above 0 out of bag, so all are weighted equally.",
                stacklevel=4,
            )
        return np.full(len(members), 1 / len(members))

    def _compute_thresholds(
        self, members: list[FittedMember], validation_indices: Indices
    ) -> OutlierThresholds:
        outputs = [member.validation_outputs[:, self._disagreement_outputs] for member in members]
        return OutlierThresholds.from_out_of_bag_outputs(
            np.array(outputs), self.weights_, mark_out_of_bag_rows(members, validation_indices)
        )

    def _warn_if_members_identical(self, members: list[FittedMember]) -> None:
        outputs = np.array([member.validation_outputs for member in members])
        tolerance = _IDENTICAL_OUTPUT_TOLERANCE * np.ptp(outputs)
        if len(members) > 1 and np.ptp(outputs, axis=0).max() <= tolerance:
            warnings.warn(
                f"The members are identical: with max_samples={self.max_samples!r} each is fitted "
                "on every row, and estimator is deterministic. Their agreement says nothing about "
                "other data. Lower max_samples.",
                stacklevel=4,
            )

    def __uxai_members__(self) -> MemberSet:
        """Return the fitted members, for `MemberSet.from_model`."""
        check_is_fitted(self)
        classes = getattr(self, "classes_", None)
        design = self._summary.create_design(self.weights_)
        models = self.estimators_
        if self.reference_estimator_ is not None and design.max_inference_scope == "data":
            models = [*models, self.reference_estimator_]
            design = replace(design, has_reference=True)
        members = [
            Member(
                steps, model, np.arange(1) if classes is None else get_sorted_class_columns(model)
            )
            for steps, model in map(split_pipeline, models)
        ]
        ensemble = EnsembleInfo(
            self._summary,
            self.estimators_samples_,
            self.uncertainty_fence_,
            self.block_size_,
            self.group_by,
        )
        return MemberSet(members, design, classes, ensemble, self._summary.has_offsets)

    def _iter_member_outputs(
        self, X: Any, predict: Callable[..., NDArray[Any]] = predict_sorted_outputs
    ) -> Iterator[NDArray[Any]]:
        check_is_fitted(self)
        task = partial(predict, X=self._validate_input(X, reset=False))
        with limit_blas_threads(is_single_threaded=False):
            yield from run_tasks(task, self.estimators_, self.n_jobs, prefer="threads")

    def _predict_member_outputs(self, X: Any) -> Floats:
        return np.array(list(self._iter_member_outputs(X)), np.float64)

    def _predict_mean_output(self, X: Any) -> Floats:
        check_is_fitted(self)
        return compute_mean_prediction(self._iter_member_outputs(X), self.weights_)

    def _predict_class_scores(self, X: Any) -> Floats:
        """Return the members' mean output, or their mean vote under a custom decision rule."""
        check_is_fitted(self)
        has_custom_rule = self._summary.has_custom_decision_rule
        predict = predict_sorted_votes if has_custom_rule else predict_sorted_outputs
        return compute_mean_prediction(self._iter_member_outputs(X, predict), self.weights_)

    def predict_uncertainty(self, X: Any) -> Floats:
        """Return the members' disagreement on each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The variance across members of the prediction, or of the predicted class's
            probability. A row above ``uncertainty_fence_`` counts as uncertain. For a
            multi-output regressor, the first output is used.
        """
        outputs = self._predict_member_outputs(X)[:, :, self._disagreement_outputs]
        return compute_disagreement(outputs, self.weights_)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return how ``fit`` routes metadata to the members.

        Returns
        -------
        MetadataRouter
            The routing.
        """
        return create_fit_router(self, estimator=self._get_base_estimator())

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_summary" in state:
            state["_summary"] = dict(vars(self._summary))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_summary" in vars(self):
            self._summary = ResamplingSummary(**vars(self)["_summary"])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimators_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.estimator is None:
            tags.input_tags.allow_nan = True
            tags.input_tags.sparse = True
            tags.input_tags.string = True
        elif hasattr(self.estimator, "__sklearn_tags__"):
            estimator_tags = get_tags(self.estimator)
            tags.input_tags = deepcopy(estimator_tags.input_tags)
            tags.target_tags.positive_only = estimator_tags.target_tags.positive_only
            if tags.classifier_tags and estimator_tags.classifier_tags:
                tags.classifier_tags.multi_class = estimator_tags.classifier_tags.multi_class
        return tags


def _check_class_count(member: FittedMember, classes: NDArray[Any]) -> None:
    if member.validation_outputs.shape[1] != len(classes):
        raise ValueError(
            f"estimator predicts {member.validation_outputs.shape[1]} classes, but y has "
            f"{len(classes)}: {classes.tolist()}. Declare only the classes that y contains."
        )
