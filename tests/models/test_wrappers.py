import category_encoders
import numpy as np
import pytest
import skrub
from catboost import CatBoostClassifier, CatBoostRegressor
from feature_engine import creation, discretisation, encoding, imputation, outliers
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import PowerTransformer, SplineTransformer, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.reference import (
    assert_efficient,
    assert_exact,
    enumerate_shapley_values,
    explain_model,
    make_output_function,
)

LIGHTGBM_CLASSIFIER = LGBMClassifier(n_estimators=8, verbose=-1)
XGBOOST_CLASSIFIER = XGBClassifier(n_estimators=5)
FOREST_CLASSIFIER = ensemble.RandomForestClassifier(4, random_state=0)
LIGHTGBM_REGRESSOR = LGBMRegressor(n_estimators=8, verbose=-1)
CATBOOST_OPTIONS = {
    "iterations": 12,
    "depth": 4,
    "verbose": 0,
    "allow_writing_files": False,
    "thread_count": 1,
}
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def make_calibrated_classifier(model, method="sigmoid", **options):
    return CalibratedClassifierCV(model, method=method, cv=2, **options)


def make_transformed_regressor(model, func=np.log, inverse_func=np.exp):
    return TransformedTargetRegressor(model, func=func, inverse_func=inverse_func)


def make_voting_classifier(*models):
    named_models = [(str(i), model) for i, model in enumerate(models)]
    return ensemble.VotingClassifier(named_models, voting="soft", weights=range(1, len(models) + 1))


def make_stacking_classifier(*models, **options):
    named_models = [(str(i), model) for i, model in enumerate(models)]
    return ensemble.StackingClassifier(named_models, cv=2, **options)


CASES = [
    (
        ensemble.StackingRegressor([("a", Ridge()), ("b", LIGHTGBM_REGRESSOR)], cv=2),
        "regression",
        "linear_exact+tree_exact",
    ),
    (
        ensemble.StackingClassifier([("a", XGBOOST_CLASSIFIER), ("b", LIGHTGBM_CLASSIFIER)], cv=2),
        "binary",
        "tree_exact",
    ),
    (
        make_stacking_classifier(
            XGBOOST_CLASSIFIER, "drop", FOREST_CLASSIFIER, SVC(), GaussianNB()
        ),
        "multiclass",
        "exact+svm_exact+tree_exact",
    ),
    (
        make_stacking_classifier(
            LIGHTGBM_CLASSIFIER,
            make_pipeline(StandardScaler(), LinearSVC()),
            final_estimator=LIGHTGBM_CLASSIFIER,
        ),
        "binary",
        "linear_exact+tree_exact",
    ),
    (
        make_stacking_classifier(
            make_calibrated_classifier(LIGHTGBM_CLASSIFIER),
            make_stacking_classifier(
                XGBOOST_CLASSIFIER, LIGHTGBM_CLASSIFIER, final_estimator=LogisticRegression()
            ),
        ),
        "binary",
        "exact+tree_exact",
    ),
    (
        make_stacking_classifier(LIGHTGBM_CLASSIFIER, XGBOOST_CLASSIFIER, passthrough=True),
        "binary",
        "exact",
    ),
    (
        ensemble.StackingRegressor([("a", SVR()), ("b", LIGHTGBM_REGRESSOR)], SVR(), cv=2),
        "regression",
        "svm_exact+tree_exact",
    ),
    (OneVsRestClassifier(LIGHTGBM_CLASSIFIER), "multiclass", "tree_exact"),
    (make_pipeline(PCA(), make_calibrated_classifier(SVC())), "binary", "svm_exact"),
    (TransformedTargetRegressor(SVR(), transformer=StandardScaler()), "regression", "svm_exact"),
    (make_transformed_regressor(KernelRidge(kernel="rbf")), "regression", "svm_exact"),
    (
        make_transformed_regressor(
            clone(LIGHTGBM_REGRESSOR).set_params(objective="huber"), np.arcsinh, np.sinh
        ),
        "regression",
        "tree_exact",
    ),
    *(
        (make_calibrated_classifier(model, calibration_method), "binary", "tree_exact")
        for model in (LIGHTGBM_CLASSIFIER, XGBOOST_CLASSIFIER, FOREST_CLASSIFIER)
        for calibration_method in ("sigmoid", "isotonic")
    ),
    (make_calibrated_classifier(LIGHTGBM_CLASSIFIER, ensemble=False), "binary", "tree_exact"),
    (make_calibrated_classifier(LogisticRegression(), "isotonic"), "binary", "linear_exact"),
    (make_calibrated_classifier(LogisticRegression(), "temperature"), "binary", "linear_exact"),
    (make_calibrated_classifier(XGBOOST_CLASSIFIER, "temperature"), "binary", "tree_exact"),
    (make_calibrated_classifier(LIGHTGBM_CLASSIFIER), "multiclass", "tree_exact"),
    (make_calibrated_classifier(XGBOOST_CLASSIFIER, "isotonic"), "multiclass", "tree_exact"),
    (FixedThresholdClassifier(LIGHTGBM_CLASSIFIER, threshold=0.2), "binary", "tree_exact"),
    (
        TunedThresholdClassifierCV(make_pipeline(StandardScaler(), XGBOOST_CLASSIFIER), cv=2),
        "binary",
        "tree_exact",
    ),
    (make_transformed_regressor(LIGHTGBM_REGRESSOR), "regression", "tree_exact"),
    (
        make_transformed_regressor(make_pipeline(StandardScaler(), Ridge()), np.log1p, np.expm1),
        "regression",
        "linear_exact",
    ),
    (
        make_transformed_regressor(GridSearchCV(Ridge(), {"alpha": [1, 2]}), np.log2, np.exp2),
        "regression",
        "linear_exact",
    ),
    (
        make_transformed_regressor(
            MLPRegressor(hidden_layer_sizes=3, max_iter=5), np.sqrt, np.square
        ),
        "regression",
        "dense_exact",
    ),
    (
        TransformedTargetRegressor(Ridge(), transformer=StandardScaler()),
        "regression",
        "linear_exact",
    ),
    (
        TransformedTargetRegressor(LIGHTGBM_REGRESSOR, transformer=StandardScaler()),
        "regression",
        "tree_exact",
    ),
    (
        TransformedTargetRegressor(LIGHTGBM_REGRESSOR, transformer=PowerTransformer()),
        "regression",
        "tree_exact",
    ),
    (
        make_voting_classifier(
            LIGHTGBM_CLASSIFIER, "drop", LogisticRegression(), FOREST_CLASSIFIER
        ),
        "multiclass",
        "linear_exact+tree_exact",
    ),
    (
        make_voting_classifier(make_calibrated_classifier(XGBOOST_CLASSIFIER), GaussianNB()),
        "binary",
        "exact+tree_exact",
    ),
    (
        ensemble.VotingRegressor([("a", Ridge()), ("b", LIGHTGBM_REGRESSOR)]),
        "regression",
        "linear_exact+tree_exact",
    ),
    (
        ensemble.BaggingClassifier(LogisticRegression(), 3, max_features=3),
        "multiclass",
        "linear_exact",
    ),
    (
        ensemble.BaggingRegressor(DecisionTreeRegressor(), 3, bootstrap_features=True),
        "regression",
        "tree_exact",
    ),
    (
        make_pipeline(make_union(StandardScaler(), SplineTransformer()), LIGHTGBM_CLASSIFIER),
        "binary",
        "tree_exact",
    ),
    (make_pipeline(make_union(StandardScaler(), PCA(2)), LIGHTGBM_CLASSIFIER), "binary", "exact"),
    (
        make_sampling_pipeline(SMOTE(random_state=0), StandardScaler(), LIGHTGBM_CLASSIFIER),
        "binary",
        "tree_exact",
    ),
    (clone(LIGHTGBM_CLASSIFIER).set_params(objective="multiclassova"), "multiclass", "tree_exact"),
    (clone(LIGHTGBM_REGRESSOR).set_params(reg_sqrt=True), "regression", "tree_exact"),
    (XGBRegressor(n_estimators=3, objective="survival:cox"), "regression", "tree_exact"),
    (CatBoostClassifier(**CATBOOST_OPTIONS), "binary", "tree_exact"),
    (CatBoostClassifier(**CATBOOST_OPTIONS), "multiclass", "tree_exact"),
    (CatBoostRegressor(**CATBOOST_OPTIONS, loss_function="Poisson"), "regression", "tree_exact"),
    (CatBoostRegressor(**CATBOOST_OPTIONS, grow_policy="Depthwise"), "regression", "exact"),
]


@pytest.mark.parametrize(
    ("model", "task", "method"),
    CASES,
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_wrapped_model_uses_the_expected_method_and_equals_enumeration(model, task, method):
    X, y = make_numeric_data(task, n_features=4)
    seed_param_names = [name for name in model.get_params() if name.endswith("random_state")]
    fitted_model = clone(model).set_params(**dict.fromkeys(seed_param_names, 0)).fit(X, y)
    assert_exact(fitted_model, X[:4], X[10:22], method)
    target_options = {} if task == "regression" else {"target": 0}
    expected = enumerate_shapley_values(make_output_function(fitted_model, 0), X[:4], X[10:22])
    sampled_result = explain_model(
        fitted_model, X[:4], X[10:22], explainer="sampling", **target_options
    )
    assert (
        np.abs(sampled_result.values - expected) <= 5 * sampled_result.standard_error + 1e-6
    ).all()
    ranker = StableRanker(
        FrozenEstimator(fitted_model), k=1, background=X[10:22], random_state=0, **target_options
    )
    np.testing.assert_allclose(ranker.fit(X).explain(X[:4]).values, expected, atol=0.03)


@pytest.mark.parametrize(
    "model",
    [
        make_calibrated_classifier(LIGHTGBM_CLASSIFIER),
        make_voting_classifier(FOREST_CLASSIFIER, LIGHTGBM_CLASSIFIER),
        make_transformed_regressor(LIGHTGBM_REGRESSOR, np.log1p, np.expm1),
        make_stacking_classifier(LIGHTGBM_CLASSIFIER, FOREST_CLASSIFIER),
    ],
)
def test_retrained_wrapper_with_many_features_agrees_with_black_box_sampling(model):
    task = "regression" if hasattr(model, "regressor") else "binary"
    X, y = make_numeric_data(task, n_rows=400, n_features=24)
    explainer = ExplanationUncertainty(model, n_retrains=8, random_state=0).fit(X, y)
    result = explainer.explain(X[:3])
    assert "tree_sampling" in result.method
    assert_efficient(result, make_output_function(explainer.estimator_)(X[:3]))
    black_box_result = explain_model(make_output_function(explainer.estimator_), X[:3], X)
    standard_errors = np.hypot(result.standard_error, black_box_result.standard_error)
    assert (np.abs(result.values - black_box_result.values) <= 5 * standard_errors + 1e-3).all()
    assert explainer.evaluate(X[:2]).efficiency.all()


def test_list_of_ensembles_is_extracted_and_equals_enumeration():
    X, y = make_numeric_data(n_features=4)
    ensembles = [
        UncertainEnsembleClassifier(model, n_estimators=3).fit(X, y)
        for model in (XGBOOST_CLASSIFIER, FOREST_CLASSIFIER)
    ]
    result = (
        ExplanationUncertainty(list(map(FrozenEstimator, ensembles)), background=X[:9])
        .fit(X)
        .explain(X[9:12])
    )
    assert result.method == "tree_exact"
    expected = [
        enumerate_shapley_values(make_output_function(member), X[9:12], X[:9])
        for member in ensembles
    ]
    np.testing.assert_allclose(result.member_values, expected, atol=1e-6)


def test_calibrated_pipeline_with_an_encoder_uses_the_exact_tree_method():
    X, y = make_people_frame()
    assert_exact(
        make_calibrated_classifier(add_encoder(LIGHTGBM_CLASSIFIER), "isotonic").fit(X, y),
        X[:4],
        X[10:22],
        "tree_exact",
    )


@pytest.mark.parametrize(
    ("steps", "method"),
    [
        ([skrub.TableVectorizer()], "tree_exact"),
        ([skrub.TableVectorizer(low_cardinality=skrub.ToCategorical())], "tree_exact"),
        (
            [
                skrub.DropCols("town"),
                skrub.Cleaner(),
                skrub.ApplyToCols(skrub.ToCategorical(), "job"),
            ],
            "tree_exact",
        ),
        ([category_encoders.OneHotEncoder(use_cat_names=True)], "tree_exact"),
        (
            [category_encoders.BinaryEncoder(cols=["job"]), category_encoders.TargetEncoder()],
            "tree_exact",
        ),
        (
            [
                imputation.AddMissingIndicator(),
                imputation.MeanMedianImputer(),
                imputation.CategoricalImputer(),
                outliers.Winsorizer(variables=["hours"]),
                discretisation.EqualFrequencyDiscretiser(variables=["age"]),
                encoding.OneHotEncoder(),
            ],
            "tree_exact",
        ),
        (
            [
                imputation.MeanMedianImputer(),
                creation.RelativeFeatures(["age"], ["hours"], ["div"]),
                category_encoders.OrdinalEncoder(),
            ],
            "exact",
        ),
        ([skrub.ApplyToCols(PCA(1), ["age", "age_group"]), skrub.TableVectorizer()], "exact"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_third_party_steps_use_the_exact_tree_method_only_if_column_wise(steps, method):
    X, y = make_people_frame()
    X["age_group"] = np.random.default_rng(0).integers(5, size=len(X)) + X.age // 30
    model = make_pipeline(*steps, clone(LIGHTGBM_CLASSIFIER)).fit(X, (y == "rich").astype(int))
    assert_exact(model, X[:4], X[10:22], method)


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"max_ctr_complexity": 1}, "tree_exact"),
        ({"max_ctr_complexity": 1, "one_hot_max_size": 3, "nan_mode": "Max"}, "tree_exact"),
        ({"max_ctr_complexity": 3, "iterations": 60}, "exact"),
    ],
)
def test_catboost_categorical_features_are_extracted_unless_combined(options, method):
    X, y = make_people_frame()
    X["job"] = X.job.fillna("none")
    model = CatBoostClassifier(**CATBOOST_OPTIONS | options, cat_features=["job", "town"]).fit(X, y)
    rows = X[:4].assign(town=["unseen", "east", "north", "south"], hours=[np.nan, 30, 40, 50])
    assert_exact(model, rows, X[10:22], method)
    fallback_reasons = (
        ExplanationUncertainty(FrozenEstimator(model), background=3).fit(X).describe().obstacles
    )
    assert ("max_ctr_complexity=1" in "".join(fallback_reasons)) == (method == "exact")


def test_leaky_relu_with_a_custom_slope_is_extracted():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    X = make_numeric_data(n_features=4)[0]
    module = nn.Sequential(nn.Linear(4, 5), nn.LeakyReLU(0.2), nn.Linear(5, 1)).double()
    result = explain_model(module, X[:3], X[10:22])
    assert result.method == "dense_exact"
    expected = enumerate_shapley_values(
        lambda rows: module(torch.tensor(rows)).detach(), X[:3], X[10:22]
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-9)


@pytest.mark.parametrize("estimator_class", [ExplanationUncertainty, StableRanker])
def test_describe_lists_the_fallback_reasons(estimator_class):
    X, y = make_numeric_data(n_features=3)
    fallback_description = (
        estimator_class(
            [
                make_pipeline(PCA(), LIGHTGBM_CLASSIFIER),
                make_voting_classifier(LIGHTGBM_CLASSIFIER, GaussianNB()),
            ],
            background=5,
        )
        .fit(X, y)
        .describe()
    )
    assert [reason.split(",")[0] for reason in fallback_description.obstacles] == [
        "The PCA step may combine columns",
        "GaussianNB has no extractor",
    ]
    extracted_description = (
        estimator_class([LIGHTGBM_CLASSIFIER], background=5).fit(X, y).describe(X[:20])
    )
    assert (extracted_description.method, extracted_description.obstacles) == ("tree_exact", ())
    assert "Nothing prevents" in repr(extracted_description)


@pytest.mark.parametrize(
    "submodel", [LIGHTGBM_REGRESSOR, XGBRegressor(n_estimators=4), Ridge(), SVR()]
)
def test_multi_output_regressor_equals_enumeration_of_each_submodel(submodel):
    X, y = make_numeric_data("regression", n_features=4)
    model = MultiOutputRegressor(submodel).fit(X, np.c_[X[:, 2] > 0, y, X[:, 3] * X[:, 0]])
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=X[10:22]).fit(X)
    for output_index, result in explainer.explain_targets(X[:4]).items():
        assert (result.method == "exact") == isinstance(submodel, SVR)
        expected = enumerate_shapley_values(
            model.estimators_[output_index].predict, X[:4], X[10:22]
        )
        np.testing.assert_allclose(result.values, expected, atol=1e-6)
