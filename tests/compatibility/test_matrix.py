"""Every public call on every kind of model, with and without retraining.

Each call either equals a reference that shares no code with the package, or raises an error that
names the cause. If the error suggests a remedy, the test also checks that remedy.
"""

import io
import pickle
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd
import pytest
import torch  # noqa: F401  (conftest skips the files that need it)
from scipy import stats
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import d2_log_loss_score, r2_score
from sklearn.model_selection import KFold
from sksurv.metrics import concordance_index_censored

from sklearn_uxai import (
    Attributions,
    ExplanationUncertainty,
    StableRanker,
    StableSelector,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
    compare_models,
    load,
    make_explanation_scorer,
    variance_curve,
)
from sklearn_uxai._statistics.survival import SurvivalOutcomes
from sklearn_uxai.explainers import IntegratedGradients, SmoothGrad
from tests.compatibility.model_kinds import MODEL_KINDS, make_kind_param
from tests.marks import slow_param
from tests.reference import (
    compute_interaction_values,
    enumerate_loss_values,
    enumerate_shapley_values,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:X does not have valid feature names",
    "ignore:Cannot compute class probabilities",
    "ignore:.*max_evaluations",
    "ignore:The score is the predictive score minus 2",
    "ignore:Stability is NaN",
)
EXPLAINED_ROWS = slice(8, 20)
# Several models predict in float32.
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


class ModelCase:
    """A fitted model of one kind, its explainers, and the enumerated values to expect."""

    def __init__(self, kind, n_retrains):
        self.kind = kind
        self.n_retrains = n_retrains
        self.model = kind.fit_model()
        self.X, self.y = kind.data
        self.rows = self.X[EXPLAINED_ROWS]
        self.background = [""] if kind.container == "text" else self.X[:4]
        self.options = {
            "output": kind.output,
            "target": kind.target,
            "time": kind.time,
            "background": self.background,
            "random_state": 0,
        }

    def fit_estimator(self, estimator_class=ExplanationUncertainty, **options):
        model = FrozenEstimator(self.model) if self.kind.is_retrainable else self.model
        estimator = estimator_class(model, n_retrains=self.n_retrains, **self.options | options)
        return estimator.fit(self.X, self.y, **self.kind.fit_params)

    @cached_property
    def explainer(self):
        return self.fit_estimator()

    @cached_property
    def ranker(self):
        return self.fit_estimator(StableRanker, k=1)

    @cached_property
    def attributions(self):
        return self.explainer.explain(self.rows)

    @cached_property
    def expected_values(self):
        return self.enumerate_values(self.model)

    @cached_property
    def expected_member_values(self):
        models = self.explainer.retrained_.estimators_ if self.n_retrains else [self.model]
        return np.array([self.enumerate_values(model) for model in models])

    def to_features(self, X):
        if self.kind.container == "text":
            return getattr(self.model, "best_estimator_", self.model)[0].transform(X).toarray()
        return X.reshape(len(X), -1) if self.kind.container == "image" else X

    def predict(self, X):
        return np.asarray(self.kind.predict(self.model, X, self.kind.target), float)

    def enumerate_values(self, model, target="default", **options):
        target = self.kind.target if target == "default" else target
        return enumerate_shapley_values(
            lambda X: self.kind.predict(model, X, target),
            self.to_features(self.rows),
            self.to_features(self.background),
            **options,
        )


@cache
def get_case(kind_name, n_retrains):
    return ModelCase(MODEL_KINDS[kind_name], n_retrains)


def check_explain(case, tmp_path):
    result = case.attributions
    assert_close(result.values, case.expected_values)
    assert_close(result.member_values, case.expected_member_values)
    assert_close(result.predictions, case.predict(case.to_features(case.rows)))
    assert_close(case.explainer.transform(case.rows), case.expected_values)


def check_explain_targets(case, tmp_path):
    results = case.explainer.explain_targets(case.rows)
    assert sorted(results, key=str) == case.kind.labels
    for label, result in results.items():
        assert_close(result.values, case.enumerate_values(case.model, label))
    results.save(tmp_path / "targets.npz")
    loaded = type(results).load(tmp_path / "targets.npz")
    expected = np.mean([np.abs(x.values).mean(axis=0) for x in results.values()], axis=0)
    assert_close(np.mean([np.abs(x.values).mean(axis=0) for x in loaded.values()], 0), expected)
    assert loaded.importance().values.shape == expected.shape


def check_explain_interactions(case, tmp_path):
    output = "raw" if case.attributions.output == "raw" else "auto"
    result = case.explainer.explain_interactions(case.rows, output=output)
    assert_close(
        result.values, case.enumerate_values(case.model, reduce=compute_interaction_values)
    )
    default_output_result = case.explainer.explain_interactions(case.rows)
    totals = default_output_result.base_values + default_output_result.values.sum(axis=(1, 2))
    assert_close(totals, default_output_result.predictions)


def check_explain_loss(case, tmp_path):
    kind = case.kind
    labels = case.y[EXPLAINED_ROWS]
    rows, background = map(case.to_features, (case.rows, case.background))
    if kind.is_survival:
        with pytest.raises(ValueError, match=r"predicts a survival risk.*Pass a function"):
            case.explainer.explain_loss(case.rows, labels)
        labels = np.linspace(0, 1, len(labels))
    elif kind.score_error or not kind.is_retrainable:
        with pytest.raises(ValueError, match=r"Pass a function|Pass loss="):
            case.explainer.explain_loss(case.rows, labels)
    else:
        has_classes = hasattr(case.explainer, "classes_")

        def compute_default_losses(X, y):
            if has_classes:
                return -np.log(np.maximum(kind.predict(case.model, X, y[0]), 1e-7))
            errors = np.abs(case.predict(X) - y)
            return -np.log1p(-errors) if kind.task == "two labels" else np.square(errors)

        targets = labels.reshape(len(labels), -1)[:, -1]
        expected = enumerate_loss_values(compute_default_losses, rows, targets, background)
        assert_close(case.explainer.explain_loss(case.rows, labels).values, expected)

    def compute_cosines(y_true, y_pred):
        return np.cos(y_pred[:, -1] if y_pred.ndim > 1 else y_pred)

    expected = enumerate_shapley_values(lambda X: np.cos(case.predict(X)), rows, background)
    assert_close(case.explainer.explain_loss(case.rows, labels, compute_cosines).values, expected)


def check_comparisons(case, tmp_path):
    result = case.attributions
    batches = Attributions.concatenate([result[:5], result[5:]])
    options = {"groups": np.arange(len(result)), "reference_groups": np.arange(len(result))}
    assert_close(batches.compare_means().values, case.expected_values.mean(axis=0))
    assert not batches.detect_drift(result, **options).drifted.any()
    if not case.n_retrains:
        with pytest.raises(ValueError, match="Set n_retrains"):
            batches.compare(result)
        return
    comparison = replace(result, values=result.values + 100).compare(result)
    assert_close(comparison.differences, 100)
    assert comparison.significant.all()
    assert not batches.compare(result).significant.any()


def check_explain_out_of_bag(case, tmp_path):
    if not case.n_retrains:
        with pytest.raises(ValueError, match="Set n_retrains"):
            case.explainer.explain_out_of_bag(case.X)
        return
    subsamples = case.explainer.retrained_.estimators_samples_
    is_out_of_bag = np.array([~np.isin(range(len(case.y)), rows) for rows in subsamples])
    weights = is_out_of_bag[:, EXPLAINED_ROWS, None] / 2
    expected = (weights * case.expected_member_values).sum(axis=0)
    assert_close(case.explainer.explain_out_of_bag(case.X).values[EXPLAINED_ROWS], expected)


def check_evaluate(case, tmp_path):
    quality = case.explainer.evaluate(case.rows)
    is_defined = np.abs(case.expected_values).sum(axis=1) > 1e-3
    expected = stats.entropy(np.abs(case.expected_values[is_defined]), axis=1)
    np.testing.assert_allclose(quality.complexity[is_defined], expected, atol=1e-3)
    assert quality.efficiency.all()


def check_split_variance(case, tmp_path):
    variance_split = case.explainer.split_variance(case.rows[:2])
    expected = case.expected_member_values[:, :2].var(axis=0, ddof=1) if case.n_retrains else np.nan
    assert_close(variance_split.total, expected)


def check_counterfactuals(case, tmp_path):
    outputs = case.predict(case.to_features(case.X))
    lower_bound = float(np.quantile(outputs, 0.1) + 0.02 * np.ptp(outputs))
    row_indices = outputs.argsort()[:3]
    is_frame = case.kind.container == "frame"
    X = case.X.iloc[row_indices] if is_frame else np.asarray(case.X)[row_indices]
    if case.kind.container == "text":
        with pytest.raises(ValueError, match="text cannot be rebuilt"):
            case.explainer.counterfactuals(X, goal=(lower_bound, None), data=case.X)
        return
    result = case.explainer.counterfactuals(X, goal=(lower_bound, None), data=case.X)
    assert result.found.all()
    assert_close(result.new_predictions, case.predict(case.to_features(result.rows)))
    assert (result.new_predictions >= lower_bound).all()


def check_predict(case, tmp_path):
    explainer = case.explainer
    expected = case.predict(case.to_features(case.rows))
    predictions = explainer.predict(case.rows)
    if (
        case.kind.task == "regression"
        and case.attributions.output == "score"
        or case.kind.time
        or case.kind.task == "two labels"
    ):
        np.testing.assert_array_equal(predictions, case.model.predict(case.rows))
    elif not is_classifier(explainer):
        assert_close(predictions.reshape(len(expected), -1)[:, -1], expected)
    elif case.attributions.output == "probability":
        class_index = explainer.classes_.tolist().index(case.kind.target)
        assert_close(explainer.predict_proba(case.rows)[:, class_index], expected)
        np.testing.assert_array_equal(predictions, case.model.predict(case.rows))
    else:
        assert not hasattr(explainer, "predict_proba")
        np.testing.assert_array_equal(predictions == case.kind.target, expected > 0)


def check_score(case, tmp_path):
    explainer = case.explainer
    stability = explainer.explain(case.X).stability
    if case.kind.score_error:
        for estimator in (explainer, case.ranker):
            with pytest.raises(ValueError, match=f"{case.kind.score_error}.*explanation_scorer"):
                estimator.score(case.X, case.y)
        scorer = make_explanation_scorer([lambda estimator, X, y: 1.0, "stability"])
        assert_close(scorer(explainer, case.X, case.y)["stability"], stability)
        return
    if case.kind.is_survival:
        events, times = SurvivalOutcomes.from_target(case.y)
        predictive_score = (
            2 * concordance_index_censored(events, times, explainer.predict(case.X))[0] - 1
        )
    elif case.kind.task == "two labels":
        predictive_score = r2_score(case.y, explainer.predict_proba(case.X))
    elif is_classifier(explainer):
        probabilities = explainer.predict_proba(case.X)[:, np.argsort(explainer.classes_)]
        predictive_score = d2_log_loss_score(case.y, probabilities)
    else:
        predictive_score = r2_score(case.y, explainer.predict(case.X))
    expected = max(predictive_score, 0) * stability if case.n_retrains else predictive_score - 2
    assert_close(explainer.score(case.X, case.y), expected)
    verified_fraction = case.ranker.explain(case.X).n_verified.mean()
    assert_close(case.ranker.score(case.X, case.y), max(predictive_score, 0) * verified_fraction)


def check_ranking(case, tmp_path):
    ranking = case.ranker.explain(case.rows)
    magnitudes = np.abs(case.expected_values)
    assert_close(
        np.take_along_axis(magnitudes, ranking.order, axis=1)[:, 0], magnitudes.max(axis=1)
    )
    assert set(ranking.to_frame().over) == {"data" if case.n_retrains else "sampling"}
    np.testing.assert_array_equal(case.ranker.transform(case.rows), ranking.ranks)
    groups = np.arange(len(magnitudes))
    global_ranking = case.ranker.explain_global(case.rows, groups=groups)
    assert global_ranking.order[0, 0] == magnitudes.mean(axis=0).argmax()


def check_records(case, tmp_path):
    if case.kind.container in ("text", "image"):
        with pytest.raises(TypeError, match="needs a model of a table"):
            case.explainer.explain_record({})
        return
    names = case.attributions.feature_names
    record = dict(zip(names, np.asarray(case.rows[:1], object)[0], strict=True))
    features = case.explainer.explain_record(record)["features"]
    assert_close([x["value"] for x in features.values()], case.expected_values[0])
    ranking = case.ranker.explain_record(record)
    assert_close(abs(ranking["ranking"][0]["value"]), np.abs(case.expected_values[0]).max())
    assert_close(ranking["prediction"], case.predict(case.rows[:1])[0])


def check_wide_frame(case, tmp_path):
    frame = case.attributions.to_frame(layout="wide")
    assert_close(frame.filter(regex="^value__"), case.expected_values)
    assert case.explainer.explain(case.rows[:0]).to_frame(layout="wide").dtypes.equals(frame.dtypes)


def check_retrained(case, tmp_path):
    if not case.n_retrains:
        assert case.explainer.retrained_ is None
        return
    explainer = case.fit_estimator(retrained=case.explainer.retrained_)
    assert explainer.retrained_ is case.explainer.retrained_
    assert_close(explainer.explain(case.rows).member_values, case.expected_member_values)


def check_summaries(case, tmp_path):
    result = case.attributions
    importance = result.importance(over="sampling", groups=np.arange(len(result)))
    assert_close(importance.values, np.abs(case.expected_values).mean(axis=0))
    dependence_table = result.dependence(0)
    member_mean = case.expected_member_values[:, :, 0].mean(axis=0)
    actual_mean = np.average(dependence_table.value, weights=dependence_table.n_rows)
    # A bin's mean lies between the retrained models' and the deployed model's, if there is one.
    max_shift = np.abs(case.expected_values[:, 0] - member_mean).mean()
    actual_shift = actual_mean - member_mean.mean()
    assert_close(actual_shift, np.clip(actual_shift, -max_shift, max_shift))
    assert_close(result.to_shap().values, case.expected_values)


def check_storage(case, tmp_path):
    case.attributions.save(tmp_path / "result.npz")
    parquet_buffer = io.BytesIO(load(tmp_path / "result.npz").to_frame().to_parquet())
    assert_close(pd.read_parquet(parquet_buffer).value, case.expected_values.ravel())
    restored_explainer = pickle.loads(pickle.dumps(case.explainer))
    restored_explainer.predict(case.rows)  # must not count as a change of the model
    assert_close(restored_explainer.explain(case.rows).member_values, case.expected_member_values)


def check_presentation(case, tmp_path):
    result = case.attributions
    assert case.explainer.describe(case.rows).method == result.method
    result.to_html(tmp_path / "report.html", ranking=case.ranker.explain(case.rows))
    assert "for 12 rows" in (tmp_path / "report.html").read_text()
    bars = result.importance(over="sampling").plot().ax_.patches
    expected_widths = np.sort(np.abs(case.expected_values).mean(axis=0))[::-1]
    assert_close([bar.get_width() for bar in bars], expected_widths)


def check_shapley_explainers(case, tmp_path):
    for explainer_name in ("exact", "sampling", "kernel"):
        result = case.fit_estimator(explainer=explainer_name).explain(case.rows)
        absolute_errors = np.abs(result.values - case.expected_values)
        assert (absolute_errors <= 5 * result.standard_error + 1e-4).all(), explainer_name


def check_tree_explainer(case, tmp_path):
    if not case.kind.has_trees:
        with pytest.raises(ValueError, match=r"'shapley'|output='raw'"):
            case.fit_estimator(explainer="tree")
        return
    result = case.fit_estimator(explainer="tree").explain(case.rows)
    assert_close(result.values.sum(axis=1), case.expected_values.sum(axis=1))
    # Under a nonlinear link, only the sum of the rescaled values equals that of the Shapley values.
    if result.output != "probability":
        assert_close(result.values, case.expected_values)


def integrate_finite_differences(predict, rows, baseline, step_count=200, step_size=1e-2):
    fractions = (np.arange(step_count) + 0.5) / step_count
    points = (baseline + fractions[:, None, None] * (rows - baseline)).reshape(-1, rows.shape[1])
    offsets = step_size * np.eye(rows.shape[1])
    gradients = [
        (predict(points + offset) - predict(points - offset)) / (2 * step_size)
        for offset in offsets
    ]
    return (rows - baseline) * np.reshape(gradients, (-1, step_count, len(rows))).mean(axis=1).T


def check_gradient_explainers(case, tmp_path):
    if not case.kind.has_gradients:
        for explainer_name in ("integrated_gradients", "smoothgrad"):
            with pytest.raises(ValueError, match="explainer='shapley'"):
                case.fit_estimator(explainer=explainer_name)
        return
    rows = case.to_features(case.rows).astype(float)
    baseline = case.to_features(case.background).mean(axis=0)
    expected = integrate_finite_differences(case.predict, rows, baseline)
    for explainer in (IntegratedGradients(), SmoothGrad(noise=1e-6)):
        actual = case.fit_estimator(explainer=explainer).transform(case.rows)
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def check_lime(case, tmp_path):
    """LIME has no exact value, so the reference is black-box LIME with the same seed."""
    options = {"explainer": "lime", "random_state": 0}
    actual = case.fit_estimator(**options, background=case.X[:30]).explain(case.rows[:2])
    features = case.to_features(case.X)
    black_box_explainer = ExplanationUncertainty(case.predict, background=features[:30], **options)
    expected = black_box_explainer.fit(features).explain(features[EXPLAINED_ROWS][:2])
    tolerance = 5 * np.hypot(actual.standard_error, expected.standard_error) + 1e-4
    assert (np.abs(actual.values - expected.values) <= tolerance).all()


QUICK_CHECKS = [
    check_explain,
    check_explain_targets,
    check_explain_interactions,
    check_explain_loss,
    check_explain_out_of_bag,
    check_comparisons,
    check_evaluate,
    check_counterfactuals,
    check_predict,
    check_ranking,
    check_records,
    check_wide_frame,
    check_summaries,
    check_storage,
]
SLOW_CHECKS = [
    check_retrained,
    check_split_variance,
    check_score,
    check_presentation,
    check_shapley_explainers,
    check_tree_explainer,
    check_gradient_explainers,
    check_lime,
]
CASE_PARAMS = [
    make_kind_param(name, n_retrains)
    for name, kind in MODEL_KINDS.items()
    for n_retrains in ([0, 4] if kind.is_retrainable else [0])
]
RETRAINABLE_KINDS = [name for name, kind in MODEL_KINDS.items() if kind.is_retrainable]


@pytest.mark.parametrize("check", [*QUICK_CHECKS, *map(slow_param, SLOW_CHECKS)])
@pytest.mark.parametrize(("kind_name", "n_retrains"), CASE_PARAMS)
def test_public_call_matches_its_reference_or_raises_the_expected_error(
    kind_name, n_retrains, check, tmp_path
):
    check(get_case(kind_name, n_retrains), tmp_path)


@pytest.mark.parametrize("kind_name", sorted(MODEL_KINDS.keys() - RETRAINABLE_KINDS))
def test_retraining_a_non_retrainable_model_raises_with_a_remedy(kind_name):
    case = get_case(kind_name, 0)
    with pytest.raises(ValueError, match=r"not a scikit-learn estimator.*n_retrains=0"):
        ExplanationUncertainty(case.model, n_retrains=4).fit(case.X, case.y)
    with pytest.raises(TypeError, match="can be retrained"):
        StableSelector(case.model).fit(case.X, case.y)
    assert_close(case.attributions.values, case.expected_values)


def make_ensemble(case):
    is_classification = is_classifier(case.explainer)
    ensemble_class = (
        UncertainEnsembleClassifier if is_classification else UncertainEnsembleRegressor
    )
    return ensemble_class(case.kind.make_model(), n_estimators=2, random_state=0)


@pytest.mark.parametrize("kind_name", list(map(make_kind_param, RETRAINABLE_KINDS)))
def test_ensemble_member_values_equal_enumeration(kind_name):
    case = get_case(kind_name, 0)
    explainer = ExplanationUncertainty(make_ensemble(case), **case.options)
    result = explainer.fit(case.X, case.y, **case.kind.fit_params).explain(case.rows)
    is_image = case.kind.container == "image"
    ensemble = explainer.estimator_[-1] if is_image else explainer.estimator_
    expected = [case.enumerate_values(member) for member in ensemble.estimators_]
    assert_close(result.member_values, expected)
    if result.output == "probability":
        assert_close(explainer.predict_proba(case.rows)[:, -1], result.predictions)


@pytest.mark.parametrize("kind_name", list(map(make_kind_param, RETRAINABLE_KINDS)))
def test_list_of_frozen_models_equals_enumeration(kind_name):
    case = get_case(kind_name, 0)
    explainer = ExplanationUncertainty([FrozenEstimator(case.model)] * 2, **case.options)
    assert_close(explainer.fit(case.X).transform(case.rows), case.expected_values)


@pytest.mark.slow
@pytest.mark.parametrize("kind_name", RETRAINABLE_KINDS)
def test_selector_keeps_the_most_important_feature_or_raises_the_expected_error(kind_name):
    kind = MODEL_KINDS[kind_name]
    selector = StableSelector(kind.make_model(), n_estimators=8, random_state=0)
    if kind.selector_error:
        with pytest.raises((TypeError, ValueError), match=kind.selector_error):
            selector.fit(*kind.data, **kind.fit_params)
    else:
        assert selector.fit(*kind.data, **kind.fit_params).get_support()[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:best_ is None")
@pytest.mark.parametrize(
    "kind_name", [name for name in RETRAINABLE_KINDS if not MODEL_KINDS[name].fit_params]
)
def test_compare_models_finds_the_most_important_feature_or_raises_the_expected_error(kind_name):
    kind = MODEL_KINDS[kind_name]

    is_regression = kind.labels == [None] or kind.task == "two outputs"
    options = {"cv": KFold(2), "scoring": "neg_mean_squared_error" if is_regression else "accuracy"}
    if kind_name == "lightgbm custom objective":  # its `predict` returns margins
        options["scoring"] = lambda model, X, y: np.mean(
            (model.predict(X, raw_score=True) > 0) == y
        )
    compare = partial(
        compare_models, {"a": kind.make_model()}, *kind.data, output=kind.output, target=kind.target
    )
    if kind.is_survival or kind.task == "two labels" or kind_name == "detector":
        with pytest.raises((TypeError, ValueError), match=r"classifier or regressor|1d array|risk"):
            compare(**options)
        return
    result = compare(**options, max_rows=20, random_state=0)
    assert np.isfinite([result.scores, result.stabilities]).all()
    assert result.importances[0].argmax() == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind_name", RETRAINABLE_KINDS)
def test_variance_curve_equals_the_enumerated_variance_or_raises_the_expected_error(kind_name):
    case = get_case(kind_name, 0)
    kind = case.kind
    options = case.options | {"n_estimators": [2], "max_samples": [0.5], "test_size": 6}
    compute_curve = partial(variance_curve, kind.make_model(), case.X, case.y, **options)
    if kind.fit_params:  # variance_curve takes no fit parameters, so the model's fit raises
        with pytest.raises(Exception, match=r"[Gg]roup|num_feature|Cannot convert"):
            compute_curve()
        return
    if kind.score_error and not is_classifier(case.explainer):
        with pytest.raises(ValueError, match=f"{kind.score_error}.*Pass a scoring"):
            compute_curve()

    def enumerate_variance(ensemble, X, y):
        if kind.container == "text":
            rows = X.toarray()
            background = np.zeros_like(rows[:1])
        else:
            rows = case.to_features(X)
            background = case.to_features(case.X[:4])
        member_values = [
            enumerate_shapley_values(
                partial(kind.predict, member, target=kind.target), rows, background
            )
            for member in ensemble.estimators_
        ]
        return np.var(member_values, axis=0, ddof=1).mean()

    curve = compute_curve(scoring=enumerate_variance)
    assert_close(curve.variance, curve.scores)
