"""New pickles are versioned, and name only classes whose location is a stored format."""

import io
import pickle
from importlib.util import find_spec

import numpy as np
import pytest
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from sksurv.tree import SurvivalTree
from sksurv.util import Surv

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    StableSelector,
    UncertainEnsembleClassifier,
    compare_models,
)
from sklearn_uxai._persistence.migrations import STATE_VERSION
from tests.datasets import make_numeric_data
from tests.results.release_1190337 import list_fixtures, read_fixture

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore:(?s).*If you are loading a serialized model",
)

# Moving one of these needs an entry in `_persistence/pickle_aliases.py`.
STORED_CLASSES = {
    "_engine.description:Description",
    "_ensemble.estimators:UncertainEnsembleClassifier",
    "_ensemble.estimators:UncertainEnsembleRegressor",
    "_ensemble.network_member:NetworkMember",
    "_estimators.explanation:ExplanationUncertainty",
    "_estimators.ranker:StableRanker",
    "_estimators.scorers:_ExplanationScorer",
    "_estimators.scorers:_MostStable",
    "_estimators.selector:StableSelector",
    "_fitting.layouts:Unflatten",
    "_fitting.texts:TermSelector",
    "_game.member:Member",
    "_game.row_independence:_SetIndex",
    "_models.column_encoder:ColumnEncoder",
    "_models.fixed:Function",
    "_models.lightgbm:NativeLightGBM",
    "_models.multilabel:MultiLabelModel",
    "_models.scaled_risk:ScaledRiskModel",
    "_models.retrain_function:RetrainFunction",
    "_models.scikit_learn.one_vs_rest:PerClassOneVsRest",
    "_models.skorch.calls:BareModule",
    "_models.tagged_classifier:TaggedClassifier",
    "_models.xgboost:NativeXGBoost",
    "_results.attributions:Attributions",
    "_results.comparison:Comparison",
    "_results.counterfactuals:Counterfactuals",
    "_results.drift:Drift",
    "_results.importance:Importance",
    "_results.interactions:Interactions",
    "_results.means:MeanAttributions",
    "_results.model_comparison:ModelComparison",
    "_results.quality:Quality",
    "_results.ranking:Ranking",
    "_results.targets:TargetAttributions",
    "_results.variance:VarianceCurve",
    "_results.variance:VarianceSplit",
    "_tables.profile:ColumnProfile",
    "explainers._bridges:FromCaptum",
    "explainers._bridges:FromShap",
    "explainers._custom:MemberView",
    "explainers._integrated:IntegratedGradients",
    "explainers._integrated:SmoothGrad",
    "explainers._lime:Lime",
    "explainers._sampling:KernelShap",
    "explainers._sampling:SamplingShapley",
    "explainers._shapley:ExactShapley",
    "explainers._shapley:Shapley",
    "explainers._shapley:TreeShap",
}


def list_pickled_classes(value):
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("sklearn_uxai."):
                names.add(f"{module.removeprefix('sklearn_uxai.')}:{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(value))).load()
    return names


def make_fitted_estimators():
    X, y = make_numeric_data(n_features=3)
    deployed = FrozenEstimator(LogisticRegression().fit(X, y))
    estimators = [
        UncertainEnsembleClassifier(n_estimators=2),
        ExplanationUncertainty(LogisticRegression()),
        StableRanker(deployed, n_retrains=4),
        StableSelector(LogisticRegression(), n_estimators=4),
    ]
    return [estimator.fit(X, y) for estimator in estimators]


class UntaggedClassifier:
    def predict_proba(self, X):
        return np.column_stack([expit(-X[:, 0]), expit(X[:, 0])])


def train_ridge(X, y, sample_weight=None, seed=None):
    return FrozenEstimator(Ridge().fit(X, y, sample_weight))


def make_explainers_of_wrapped_models():
    """Return explainers that hold the wrappers which no released fixture has."""
    X, y = make_numeric_data("multiclass", n_features=3)
    texts = [f"{word} film {i}0" for i, word in enumerate(["good", "bad"] * 10)]
    text_model = CalibratedClassifierCV(make_pipeline(TfidfVectorizer(), LogisticRegression()))
    search = GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": [1, 2, 3, 4]})
    one_vs_rest = FrozenEstimator(OneVsRestClassifier(search).fit(X, y))
    return [
        ExplanationUncertainty(UntaggedClassifier()).fit(X),
        ExplanationUncertainty(FrozenEstimator(text_model.fit(texts, [1, 0] * 10))).fit(texts),
        ExplanationUncertainty(one_vs_rest, n_retrains=4, background=5).fit(X, y),
        ExplanationUncertainty(train_ridge(X, y), n_retrains=4, retrain=train_ridge).fit(X, y),
        ExplanationUncertainty(DecisionTreeClassifier(), target=0).fit(X, X > 0),
        ExplanationUncertainty(SurvivalTree(max_depth=1), time=1).fit(
            X, Surv.from_arrays(y > 0, np.abs(X[:, 0]))
        ),
    ]


def make_monitoring_results():
    """Return the results that no released fixture has."""
    X, y = make_numeric_data(n_features=3)
    explainer = ExplanationUncertainty(LogisticRegression(), random_state=0).fit(X, y)
    result = explainer.explain(X)
    return [
        explainer.explain_targets(X[:2]),
        result.compare(result),
        result.compare_means(),
        result.detect_drift(result),
        compare_models({"a": LogisticRegression(), "b": LogisticRegression(C=0.1)}, X, y, cv=2),
    ]


def test_pickles_name_only_the_stored_classes():
    """The released fixtures supply every kind of estimator, model and result."""
    groups = ("fitted", "unfitted", "results")
    fixture_names = [f"{group}/{name}" for group in groups for name in list_fixtures(group)]
    pickled_objects = [
        *make_fitted_estimators(),
        *make_explainers_of_wrapped_models(),
        *make_monitoring_results(),
        *map(read_fixture, fixture_names),
    ]
    assert set().union(*map(list_pickled_classes, pickled_objects)) == STORED_CLASSES


def test_stored_keys_that_follow_dataclass_fields_are_unchanged():
    """Renaming one of these fields needs a new state version."""
    ensemble, _, ranker, _ = make_fitted_estimators()
    method = ranker.__getstate__()["_fitted_method"]
    assert set(method) == {"criterion", "max_evaluations", "name", "over"}
    assert set(method["criterion"]) == {"absolute", "alpha", "direction", "guarantee", "k"}
    assert set(ensemble.__getstate__()["_summary"]) == {
        "confidence_threshold",
        "data_factor",
        "has_custom_decision_rule",
        "has_offsets",
        "n_units",
        "pair_fraction",
        "pair_ratio",
        "residual_kurtosis",
        "residual_variance",
        "row_hashes",
        "total_frequency",
        "unit_indices",
        "unit_type",
    }


def test_unversioned_state_with_a_trailing_underscore_parameter_stays_unfitted():
    explainer = object.__new__(ExplanationUncertainty)
    explainer.__setstate__({**vars(ExplanationUncertainty()), "lambda_": 2.0})
    assert explainer.lambda_ == 2.0
    assert not explainer.__sklearn_is_fitted__()


def test_placeholder_modules_have_a_spec():
    """`find_spec` raises for an imported module without one, and tools call it on every module."""
    name = "sklearn_uxai._ranking.external"
    assert find_spec(name).name == name


def test_state_of_a_later_version_raises_with_the_version():
    for estimator in make_fitted_estimators():
        state = estimator.__getstate__()
        assert state["_state_version"] == STATE_VERSION
        with pytest.raises(ValueError, match=f"state version {STATE_VERSION + 1}.*Upgrade"):
            object.__new__(type(estimator)).__setstate__(
                state | {"_state_version": STATE_VERSION + 1}
            )


def test_unpickled_explainer_predicts_without_building_its_game(monkeypatch):
    X, y = make_numeric_data(n_features=3)
    explainer = ExplanationUncertainty(LogisticRegression()).fit(X, y)
    monkeypatch.delattr("sklearn_uxai._engine.state.build_game")
    restored = pickle.loads(pickle.dumps(explainer))
    np.testing.assert_array_equal(restored.predict_proba(X), explainer.predict_proba(X))
