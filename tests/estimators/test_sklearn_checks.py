"""scikit-learn's estimator checks. The default models take minutes: see `make test-slow`."""

import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import estimator_checks as checks

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    StableSelector,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from sklearn_uxai._ensemble import base
from sklearn_uxai._ensemble.default_model import create_default_model

SMALL_ENSEMBLE = {"n_estimators": 2}
BOOSTER = HistGradientBoostingClassifier(max_iter=10, min_samples_leaf=3)
ESTIMATORS = [
    UncertainEnsembleRegressor(**SMALL_ENSEMBLE),
    UncertainEnsembleClassifier(LogisticRegression(), **SMALL_ENSEMBLE),
    ExplanationUncertainty(UncertainEnsembleClassifier(BOOSTER, **SMALL_ENSEMBLE), background=10),
    ExplanationUncertainty(UncertainEnsembleRegressor(Ridge(), **SMALL_ENSEMBLE)),
    StableRanker(UncertainEnsembleClassifier(LogisticRegression(), n_estimators=5)),
    StableSelector(Ridge(), n_estimators=4),
]
TRANSFORMER_CHECKS = [
    checks.check_get_feature_names_out_error,
    checks.check_transformer_get_feature_names_out,
    checks.check_transformer_get_feature_names_out_pandas,
    checks.check_set_output_transform,
    checks.check_set_output_transform_pandas,
    checks.check_set_output_transform_polars,
    checks.check_global_output_transform_pandas,
    checks.check_global_set_output_transform_polars,
]

pytestmark = pytest.mark.filterwarnings("default")


@checks.parametrize_with_checks(ESTIMATORS)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator",
    [*ESTIMATORS, UncertainEnsembleClassifier(**SMALL_ENSEMBLE)],
    ids=lambda value: type(value).__name__,
)
def test_dataframe_column_names_are_consistent(estimator):
    checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("check", TRANSFORMER_CHECKS)
@pytest.mark.parametrize(
    "estimator",
    [estimator for estimator in ESTIMATORS if hasattr(estimator, "transform")],
    ids=lambda value: type(value).__name__,
)
def test_transformer_passes_feature_names_out_and_set_output_checks(estimator, check):
    check(type(estimator).__name__, estimator)


@pytest.fixture
def _shorten_default_boosting(monkeypatch):
    """Boost for 5 rounds instead of 100, which take the same code paths."""

    def create_short_model(is_classifier):
        model = create_default_model(is_classifier=is_classifier)
        return model.set_params(model__max_iter=5, model__learning_rate=0.5)

    monkeypatch.setattr(base, "create_default_model", create_short_model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ensemble_class", "check"),
    [
        (UncertainEnsembleClassifier, checks.check_classifiers_train),
        (UncertainEnsembleRegressor, checks.check_regressors_train),
    ],
)
def test_default_ensemble_with_all_rounds_passes_the_accuracy_check(ensemble_class, check):
    check(ensemble_class.__name__, ensemble_class())


@pytest.mark.slow
@pytest.mark.usefixtures("_shorten_default_boosting")
@checks.parametrize_with_checks(
    [
        UncertainEnsembleClassifier(n_estimators=8),
        UncertainEnsembleRegressor(n_estimators=8),
        ExplanationUncertainty(),  # its ensemble has the default of 30 members
        StableRanker(),
        StableSelector(LogisticRegression()),
    ]
)
def test_default_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)
