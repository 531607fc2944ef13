"""Compares candidate models by their predictive scores and the stability of their attributions."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer
from sklearn.utils import check_scalar

from sklearn_uxai._engine.state import FittedModels, FittedState
from sklearn_uxai._estimators.explanation import ExplanationUncertainty
from sklearn_uxai._estimators.predictive_score import score_predictions
from sklearn_uxai._fitting.candidate_splits import (
    LabeledRows,
    create_splits,
    create_weighted_sample,
    find_unit_indices,
    hold_out_rows,
)
from sklearn_uxai._fitting.candidates import CrossValidation, CrossValidator, clone_candidates
from sklearn_uxai._models.outputs import has_probabilities
from sklearn_uxai._results.importance import Importance
from sklearn_uxai._results.model_comparison import ModelComparison
from sklearn_uxai._runtime.randomness import draw_seed
from sklearn_uxai._runtime.validation import check_choice
from sklearn_uxai._statistics.candidates import (
    StabilityEstimate,
    compute_attribution_products,
    compute_score_standard_errors,
    describe_uselessness,
    estimate_stability,
)
from sklearn_uxai._statistics.importance import MIN_UNITS, RowSample
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats, Indices


def compare_models(
    candidates: Mapping[str, Any],
    X: Any,
    y: Any,
    *,
    cv: Any = 5,
    scoring: str | Callable[..., float] | None = None,
    within: float | None = None,
    groups: Any = None,
    sample_weight: Any = None,
    output: str = "auto",
    target: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    block_size: int | str = "auto",
    max_rows: int = 100,
    n_jobs: int | None = None,
    random_state: Any = None,
) -> ModelComparison:
    """Compare models by how well they predict, and by how stable their attributions are.

    Each candidate is cross-validated on the same splits. Then ``max_rows`` rows are held out,
    and :class:`ExplanationUncertainty` retrains it on halves of the others and explains them.
    That is 36 fits of each candidate with ``cv=5``, of which 30 are on half of the rows.

    Parameters
    ----------
    candidates : dict
        Classifiers, or regressors, by name. They are cloned. Each receives all columns of ``X``,
        and a Pipeline may select some. One of this package's ensembles keeps its own members.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
        The rows, at least 50.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        The targets.
    cv : int, splitter or iterable of splits, default=5
        As for :func:`~sklearn.model_selection.cross_val_score`, with at least two splits. With
        ``groups``, an integer gives folds of whole groups.
    scoring : str or callable, default=None
        A scikit-learn scorer. By default D² log loss or R², for which a constant scores about 0.
    within : float, default=None
        How far below the highest score that of ``best_`` may be, as for :func:`most_stable`.
    groups : array-like of shape (n_samples,), default=None
        Labels of related rows, which no fold or subsample separates. At least 10 are needed.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights for the fits, the scores and the explained rows. Without metadata routing, they go
        to a Pipeline's last step.
    output : {"auto", "raw"}, default="auto"
        What to explain, as for :class:`ExplanationUncertainty`. All candidates must have it in the
        same units.
    target : label, default=None
        The class or output to explain, as for :class:`ExplanationUncertainty`. The scores still
        cover all outputs, so to judge one, pass only its column as ``y``.
    feature_groups : dict, "auto" or float, default=None
        The columns that act as one feature, as for :class:`ExplanationUncertainty`.
    feature_names : array-like, default=None
        Names for the columns of an array.
    block_size : int or "auto", default="auto"
        The number of consecutive rows that are held out and resampled together, as for the
        ensembles. It does not change ``cv``.
    max_rows : int, default=100
        The maximum number of rows to explain. At most a fifth of the rows or groups is held out.
    n_jobs : int, default=None
        The number of models to fit, or batches to explain, in parallel. It never changes a result.
    random_state : int, RandomState or Generator, default=None
        Fixes the held-out rows, the subsamples, and any seed that a model or ``cv`` lacks.

    Returns
    -------
    ModelComparison
        The scores, stabilities and importances. If every candidate is useless, its ``best_`` is
        None, and a warning says why.

    References
    ----------
    Shaikhina, Bhatt, Zhang, Georgatzis, Xiang and Weller (2021). Effects of Uncertainty
    on the Quality of Feature Importance Explanations.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import compare_models
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> candidates = {"plain": Ridge(1e-6), "shrunk": Ridge(0.1), "flat": Ridge(1000)}
    >>> comparison = compare_models(candidates, X, y, random_state=0)
    >>> comparison.best_
    'shrunk'
    >>> comparison.is_useful.tolist()
    [True, True, False]
    """
    check_choice(output, "output", ("auto", "raw"))
    check_scalar(max_rows, "max_rows", Integral, min_val=MIN_UNITS)
    if within is not None:
        check_scalar(within, "within", Real, min_val=0)
    models = clone_candidates(candidates, has_groups=groups is not None)
    has_classes = all(map(is_classifier, models.values()))
    scoring_name, scorer = _resolve_scoring(scoring, has_classes)
    data = LabeledRows.from_params(X, y, groups, sample_weight, has_classes)
    unit_indices = find_unit_indices(data, block_size)

    # All candidates get the same seed, so that none's result depends on the others.
    seed = draw_seed(random_state)
    split_rng, holdout_rng = np.random.default_rng(seed).spawn(2)
    validator = CrossValidator(data, create_splits(cv, data, split_rng), scorer, seed, n_jobs)
    validations = {}
    for name, model in models.items():
        with _name_candidate_in_errors(name):
            validations[name] = validator.cross_validate(model)

    holdout = hold_out_rows(data, unit_indices, max_rows, holdout_rng)
    rows = create_weighted_sample(data, unit_indices, holdout.test)
    summaries: dict[str, _AttributionSummary] = {}
    for name, model in models.items():
        explainer = _CandidateExplainer(
            model,
            output=output,
            target=target,
            feature_groups=feature_groups,
            feature_names=feature_names,
            block_size=block_size,
            n_jobs=n_jobs,
            random_state=seed,
        )
        with _name_candidate_in_errors(name):
            summaries[name] = _explain_candidate(
                explainer, data.take_rows(holdout.train), data.take_rows(holdout.test), rows
            )
        _check_comparable(summaries)

    comparison = ModelComparison(
        names=np.array(list(models), object),
        scoring=scoring_name,
        within=None if within is None else float(within),
        n_rows=len(holdout.test),
        n_training_rows=len(holdout.train),
        **_summarize_scores(list(validations.values()), validator, unit_indices),
        **_summarize_attributions(list(summaries.values()), rows),
    )
    _warn_if_undecided(comparison)
    return comparison


def _resolve_scoring(scoring: Any, has_classes: bool) -> tuple[str, Callable[..., float]]:
    """Return the name of `scoring`, and its scorer."""
    if scoring is None:
        return "d2_log_loss_score" if has_classes else "r2", score_predictions
    if not (isinstance(scoring, str) or callable(scoring)):
        raise TypeError(f"scoring must be one name or one callable, got scoring={scoring!r}.")
    return scoring if isinstance(scoring, str) else "score", get_scorer(scoring)


@contextmanager
def _name_candidate_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This concerns candidates[{name!r}].")
        raise


class _CandidateExplainer(ExplanationUncertainty):
    """Skips the thresholds that flag uncertain rows, which a comparison does not report."""

    def _extend_state(self, state: FittedState, models: FittedModels, table: Table) -> FittedState:
        return state


class _AttributionSummary(NamedTuple):
    """What is kept of one candidate's attributions, so that its members can be released."""

    values: Floats
    row_targets: NDArray[Any]
    stability: StabilityEstimate
    importance: Importance
    output_unit: str


def _explain_candidate(
    explainer: ExplanationUncertainty, training: LabeledRows, test: LabeledRows, rows: RowSample
) -> _AttributionSummary:
    group_params = {} if training.groups is None else {"groups": training.groups}
    explainer.fit(training.X, training.y, **training.weight_params, **group_params)
    result = explainer.explain(test.X)
    # Absolute values have no sign to mix, so rows that explain different classes are pooled.
    pooled_result = replace(result, target=np.full(len(result), None))
    return _AttributionSummary(
        result.values,
        result.target,
        estimate_stability(result.values, result.member_values, result.retraining, rows),
        pooled_result.importance(groups=rows.units, sample_weight=rows.weights),
        _describe_output_unit(explainer),
    )


def _describe_output_unit(explainer: ExplanationUncertainty) -> str:
    """Return the name of the explained output. Unlike `output`, it tells raw outputs apart."""
    engine = explainer.__uxai_engine__()
    if not engine.state.output.is_raw:
        return engine.get_output_name(engine.game)
    member = engine.member_set.members[0]
    if engine.member_set.classes is not None:
        return "log-odds" if has_probabilities(member.model) else "margin"
    rows = engine.game.background.rows.native
    has_link = not np.allclose(member.predict_rows(rows, True), member.predict_rows(rows, False))
    return "margin" if has_link else "prediction"


def _check_comparable(summaries: dict[str, _AttributionSummary]) -> None:
    """Raise unless the last candidate has the output unit and the features of the first."""
    names = list(summaries)
    first_summary = summaries[names[0]]
    last_summary = summaries[names[-1]]
    if last_summary.output_unit != first_summary.output_unit:
        raise ValueError(
            f"The candidates must explain outputs in the same units, but {names[0]!r} explains its "
            f"{first_summary.output_unit} and {names[-1]!r} its {last_summary.output_unit}. Use "
            "output='auto', and wrap a classifier without probabilities in CalibratedClassifierCV."
        )
    feature_names = first_summary.importance.feature_names
    if not np.array_equal(last_summary.importance.feature_names, feature_names):
        raise ValueError(
            f"The candidates must have the same features, but those of {names[0]!r} and "
            f"{names[-1]!r} differ. For texts, give all candidates the same vectorizer."
        )


def _summarize_scores(
    validations: list[CrossValidation], validator: CrossValidator, unit_indices: Indices
) -> dict[str, Any]:
    """Return the fields of `ModelComparison` that come from cross-validation."""
    constant_score = validator.score_constant()
    test_indices = np.concatenate([split.test for split in validator.splits])
    rows = create_weighted_sample(validator.data, unit_indices, test_indices)
    targets = validator.data.numeric_targets[test_indices]
    reasons = [
        describe_uselessness(x.scores.mean(), constant_score, x.predictions, targets, rows)
        for x in validations
    ]
    fold_scores = np.array([x.scores for x in validations])
    size_ratio = len(test_indices) / sum(len(split.train) for split in validator.splits)
    return {
        "fold_scores": fold_scores,
        "score_standard_errors": compute_score_standard_errors(fold_scores, size_ratio),
        "constant_score": constant_score,
        "why_useless": np.array(reasons, object),
    }


def _summarize_attributions(
    summaries: list[_AttributionSummary], rows: RowSample
) -> dict[str, Any]:
    """Return the fields of `ModelComparison` that come from the attributions."""
    stabilities, standard_errors, degrees = np.transpose([x.stability for x in summaries])
    importances = [x.importance for x in summaries]
    feature_names = importances[0].feature_names
    intervals = np.full((len(summaries), len(feature_names), 2), np.nan)
    for interval, importance in zip(intervals, importances, strict=True):
        if importance.over == "data" and not importance.why_no_interval:
            interval[:] = np.transpose(importance.confidence_interval())
    values = np.array([x.values for x in summaries])
    row_targets = np.array([x.row_targets for x in summaries], object)
    return {
        "stabilities": stabilities,
        "stability_standard_errors": standard_errors,
        "stability_degrees_of_freedom": degrees,
        "importances": np.array([x.values for x in importances]),
        "importance_intervals": intervals,
        "attribution_products": compute_attribution_products(values, row_targets, rows.weights),
        "feature_names": feature_names,
        "output": importances[0].output,
        "target": np.fromiter(dict.fromkeys(row_targets.flat), object),
    }


def _warn_if_undecided(comparison: ModelComparison) -> None:
    if undefined_names := comparison.names[np.isnan(comparison.stabilities)].tolist():
        warnings.warn(
            f"Stability is NaN for the candidates {undefined_names}, because there is a single "
            "member, or the members were trained on every row. They rank last.",
            stacklevel=3,
        )
    if comparison.best_ is None:
        reasons = zip(comparison.names, comparison.why_useless, strict=True)
        warnings.warn(
            "best_ is None, because every candidate is useless: "
            f"{'; '.join(f'{name!r} {reason}' for name, reason in reasons)}.",
            stacklevel=3,
        )
