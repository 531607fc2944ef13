import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.cluster import KMeans
from sklearn.ensemble import AdaBoostClassifier, IsolationForest, RandomForestRegressor
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from statsmodels.api import Logit

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier
from tests.datasets import make_numeric_data
from tests.reference import assert_efficient, enumerate_shapley_values

X, Y = make_numeric_data(n_features=4)
ROWS = X[:3]
BACKGROUND = X[10:22]


def assert_matches_enumeration(model, predict, method, **options):
    """Check the attributions and the ranker's top feature against enumeration."""
    expected = enumerate_shapley_values(predict, ROWS, BACKGROUND)
    explainer = clone(ExplanationUncertainty(model, background=BACKGROUND, **options)).fit(X)
    result = explainer.explain(ROWS)
    assert result.method == method
    np.testing.assert_allclose(result.values, expected, atol=2e-6)
    ranking = StableRanker(model, k=1, background=BACKGROUND, **options).fit(X).explain(ROWS)
    np.testing.assert_array_equal(ranking.order[:, 0], np.abs(expected).argmax(axis=1))
    return result


def predict_nonlinear(rows):
    return np.sin(rows[:, 0]) * rows[:, 1] + rows[:, 2]


@pytest.mark.parametrize(
    "wrap_model", [lambda model: model, FrozenEstimator, lambda model: [model, model]]
)
def test_plain_function_equals_enumeration_and_can_be_pickled(wrap_model):
    assert_matches_enumeration(wrap_model(predict_nonlinear), predict_nonlinear, "exact")
    restored_explainer = pickle.loads(
        pickle.dumps(ExplanationUncertainty(wrap_model(predict_nonlinear)).fit(X))
    )
    assert_efficient(restored_explainer.explain(X), restored_explainer.predict(X))


def test_statsmodels_result_and_its_predict_method_equal_enumeration():
    result = Logit(Y, X).fit(disp=0)
    assert_matches_enumeration(result.predict, result.predict, "exact")
    assert_matches_enumeration(result, result.predict, "exact")


def test_function_that_mutates_its_input_does_not_corrupt_the_background():
    def predict_in_place(rows):
        rows *= 2
        return rows.sum(axis=1)

    assert_matches_enumeration(predict_in_place, lambda rows: 2 * rows.sum(axis=1), "exact")


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize(
    "objective", ["binary:logistic", "reg:squarederror", "survival:cox", "rank:pairwise"]
)
def test_native_xgboost_booster_equals_enumeration(objective, is_raw):
    labels = Y + 1 if objective == "survival:cox" else Y  # survival times must be positive
    training_data = xgboost.DMatrix(X, labels)
    booster = xgboost.train({"objective": objective}, training_data, 5)

    def predict(rows):
        return booster.predict(xgboost.DMatrix(rows), output_margin=is_raw)

    assert_matches_enumeration(booster, predict, "tree_exact", output="raw" if is_raw else "auto")


def test_native_multiclass_lightgbm_booster_equals_enumeration():
    training_data = lightgbm.Dataset(X, make_numeric_data("multiclass", n_features=4)[1])
    booster = lightgbm.train(
        {"objective": "multiclass", "num_class": 3, "verbose": -1}, training_data, 4
    )
    assert_matches_enumeration(
        booster, lambda rows: booster.predict(rows)[:, 2], "tree_exact", target=2
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torch_module_is_extracted_and_stays_in_training_mode(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    nn = torch.nn
    module = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(), nn.Linear(6, 2)).double()
    reference_module = pickle.loads(pickle.dumps(module)).eval()
    module = module.to(device)
    assert_matches_enumeration(
        module, lambda x: reference_module(torch.tensor(x))[:, 1].detach(), "dense_exact", target=1
    )
    gradient_explainer = ExplanationUncertainty(
        module, explainer="integrated_gradients", target=1
    ).fit(X)
    assert_efficient(
        gradient_explainer.explain(ROWS),
        reference_module(torch.tensor(ROWS))[:, 1].detach(),
        atol=0.02,
    )
    assert module.training


def test_lstm_receives_sequences_in_their_original_shape():
    torch = pytest.importorskip("torch")

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(2, 3, batch_first=True)

        def forward(self, rows):
            return self.lstm(rows)[0][:, -1].sum(dim=1)

    module = Recurrent()
    sequences = np.random.default_rng(0).normal(size=(60, 5, 2)).astype("f4")
    result = (
        ExplanationUncertainty(module, background=sequences[:8])
        .fit(sequences)
        .explain(sequences[:3])
    )
    assert list(result.feature_names[:3]) == ["x[0, 0]", "x[0, 1]", "x[1, 0]"]
    assert_efficient(result, module(torch.tensor(sequences[:3])).detach(), atol=1e-5)


def test_image_model_can_be_retrained():
    images = X.reshape(-1, 2, 2)
    model = make_pipeline(FunctionTransformer(lambda x: x[:, 0, :] - x[:, 1, :]), Ridge())
    explainer = ExplanationUncertainty(model, feature_names=[["a", "b"], ["c", "d"]]).fit(images, Y)
    result = explainer.explain(images[:4])
    assert result.member_values.shape == (30, 4, 4)
    assert list(explainer.get_feature_names_out()) == list("abcd")
    assert_efficient(result, explainer.predict(images[:4]))
    with pytest.raises(ValueError, match=r"must have the shape \(2, 2\)"):
        explainer.explain(X)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("output", ["auto", "raw"])
def test_adaboost_is_extracted(n_classes, output):
    labels = np.digitize(X[:, 0] + X[:, 1], [0, 1][: n_classes - 1])
    tree = DecisionTreeClassifier(max_depth=2)
    model = AdaBoostClassifier(tree, n_estimators=8, random_state=0).fit(X, labels)

    def predict(rows):
        outputs = model.decision_function(rows) if output == "raw" else model.predict_proba(rows)
        return outputs if outputs.ndim == 1 else outputs[:, 1]

    assert_matches_enumeration(
        FrozenEstimator(model), predict, "tree_exact", output=output, target=1
    )


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (IsolationForest(n_estimators=10, random_state=0), "tree_exact"),
        (IsolationForest(n_estimators=20, max_features=3, random_state=0), "tree_exact"),
        (GaussianMixture(2, random_state=0), "exact"),
    ],
)
def test_outlier_detector_is_explained_on_score_samples(model, method):
    fitted_model = make_pipeline(StandardScaler(), model).fit(X)
    frozen_result = assert_matches_enumeration(
        FrozenEstimator(fitted_model), fitted_model.score_samples, method
    )
    assert frozen_result.output == "score"
    explainer = ExplanationUncertainty(clone(fitted_model), background=20, random_state=0).fit(X)
    result = explainer.explain([[0, 0, 9, 0]])
    assert result.values[0].argmin() == 2
    assert result.confidence_interval()[1][0, 2] < 0


@pytest.mark.parametrize(
    ("model", "fit_params"),
    [
        (xgboost.XGBRanker(n_estimators=3), {"qid": np.arange(300) // 10}),
        (lightgbm.LGBMRanker(n_estimators=3, verbose=-1), {"group": [10] * 30}),
    ],
)
def test_ranking_model_is_resampled_by_query(model, fit_params):
    fitted_model = clone(model).fit(X, Y, **fit_params)
    assert_matches_enumeration(FrozenEstimator(fitted_model), fitted_model.predict, "tree_exact")
    ensemble = ExplanationUncertainty(model, background=5).fit(X, Y, **fit_params).estimator_
    assert set(np.bincount(ensemble.estimators_samples_[0] // 10)) <= {0, 10}


class LabelOnlyClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.threshold_ = np.median(X[:, 0])
        return self

    def predict(self, X):
        return self.classes_[(X[:, 0] + X[:, 1] / 2 > self.threshold_).astype(int)]


def test_label_only_classifier_is_explained_on_its_votes():
    model = LabelOnlyClassifier().fit(X, np.array(["no", "yes"])[Y])
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=BACKGROUND, target="no")
    result = explainer.fit(X).explain(ROWS)
    np.testing.assert_allclose(
        result.values,
        enumerate_shapley_values(lambda x: model.predict(x) == "no", ROWS, BACKGROUND),
        atol=1e-12,
    )
    assert result.output == "vote"
    assert ExplanationUncertainty(LabelOnlyClassifier()).fit(X, Y).explain(X).member_std.any()
    with pytest.raises(ValueError, match="labels only"):
        explainer.set_params(output="raw").fit(X)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (Ridge(), "linear_exact"),
        (RandomForestRegressor(3), "tree_exact"),
        (xgboost.XGBRegressor(n_estimators=3), "tree_exact"),
        (MLPRegressor(hidden_layer_sizes=4, max_iter=5), "dense_exact"),
        (MultiOutputRegressor(Ridge()), "linear_exact"),
    ],
)
def test_target_selects_one_output_of_a_multi_output_regressor(model, method):
    targets = np.c_[Y, 3 * predict_nonlinear(X)]
    fitted_model = clone(model).fit(X, targets)
    assert_matches_enumeration(
        FrozenEstimator(fitted_model), lambda x: fitted_model.predict(x)[:, 1], method, target=1
    )
    explainer = ExplanationUncertainty(model, background=5).fit(X, targets)
    for target, result in explainer.explain_targets(ROWS).items():
        assert_efficient(result, explainer.predict(ROWS)[:, target], atol=1e-5)
    with pytest.raises(ValueError, match=r"has 2 outputs, but target=None\. Set target"):
        explainer.explain(ROWS)
    with pytest.raises(ValueError, match="from 0 to 1, but is 2"):
        ExplanationUncertainty(FrozenEstimator(fitted_model), target=2).fit(X)


@pytest.mark.parametrize("explainer", ["shapley", "sampling", "kernel", "lime"])
@pytest.mark.parametrize(
    "model", [LogisticRegression(), xgboost.XGBClassifier(n_estimators=2), GaussianNB()]
)
def test_explain_targets_matches_explaining_each_class_separately(model, explainer):
    labels = np.array(list("abc"))[make_numeric_data("multiclass", n_features=4)[1]]
    frozen_ensemble = FrozenEstimator(
        UncertainEnsembleClassifier(model, n_estimators=2).fit(X, labels)
    )
    estimator = ExplanationUncertainty(
        frozen_ensemble, explainer=explainer, background=BACKGROUND, random_state=0
    )
    results_by_label = estimator.fit(X).explain_targets(ROWS)
    assert list(results_by_label) == list("abc")
    for label, result in results_by_label.items():
        expected = estimator.set_params(target=label).fit(X).explain(ROWS)
        assert (np.abs(result.values - expected.values) <= 4 * expected.standard_error + 1e-9).all()
        np.testing.assert_array_equal(result.target, expected.target)
        np.testing.assert_allclose(result.predictions, expected.predictions)


def make_reviews():
    rng = np.random.default_rng(0)
    words = np.array(["good", "bad", "plot", "cast", "long", "film", "the", "fine"])
    texts = pd.Series([" ".join(rng.choice(words, 5)) for _ in range(200)], index=range(7, 207))
    return texts, texts.str.count("good") + rng.normal(size=200) > texts.str.count("bad")


def test_text_is_explained_by_its_terms_against_an_empty_document():
    texts, is_positive = make_reviews()
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, is_positive)
    result = (
        ExplanationUncertainty(FrozenEstimator(model), output="raw").fit(texts).explain(texts[:4])
    )
    np.testing.assert_allclose(
        result.values, model[0].transform(texts[:4]).toarray() * model[1].coef_
    )
    assert list(result.feature_names) == list(model[0].get_feature_names_out())
    assert list(result.index) == [7, 8, 9, 10]


@pytest.mark.parametrize(
    "model_name", ["pipeline", "ensemble of pipelines", "pipeline with an ensemble", "deployed"]
)
def test_text_model_members_share_one_vocabulary(model_name):
    texts, is_positive = make_reviews()
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    model = {
        "pipeline": pipeline,
        "ensemble of pipelines": UncertainEnsembleClassifier(pipeline),
        "pipeline with an ensemble": make_pipeline(
            pipeline[0], UncertainEnsembleClassifier(pipeline[1])
        ),
        "deployed": FrozenEstimator(clone(pipeline).fit(texts, is_positive)),
    }[model_name]
    n_retrains = 30 if model_name == "deployed" else 0
    ranker = StableRanker(model, k=1, n_retrains=n_retrains, random_state=0)
    ranking = ranker.fit(list(texts), is_positive).explain(["a good good film"])
    assert (ranking.feature_names[ranking.order[0, 0]], ranking.n_verified[0]) == ("good", 1)
    assert ranker.predict(["good good", "bad bad"]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("model", "rows", "error_type", "message"),
    [
        (lambda x: x.sum(), X, ValueError, r"<lambda> returned an array of shape \(\)"),
        (lambda x: x[:1, 0], X, ValueError, "must return a value, or a row of values, for each"),
        (lambda x: np.full(len(x), np.nan), X, ValueError, "<lambda> returned NaN"),
        (lambda x: ["yes"] * len(x), X, ValueError, "must return numbers"),
        (KMeans(2), X, ValueError, "A clusterer cannot be retrained"),
        (StandardScaler(), X, TypeError, "a model that scores rows"),
        (LogisticRegression(), ["a text"] * 300, ValueError, "starts with a TfidfVectorizer"),
        (
            make_pipeline(HashingVectorizer(), Ridge()),
            ["a text"] * 300,
            ValueError,
            "one vocabulary",
        ),
    ],
)
def test_unsupported_model_raises_a_descriptive_error(model, rows, error_type, message):
    with pytest.raises(error_type, match=message):
        ExplanationUncertainty(model).fit(rows, Y)


def test_feature_names_and_n_retrains_are_validated_for_a_function():
    with pytest.raises(ValueError, match="each of the 4 columns, but has 2"):
        ExplanationUncertainty(predict_nonlinear, feature_names=["a", "b"]).fit(X)
    with pytest.raises(ValueError, match="not a scikit-learn estimator"):
        ExplanationUncertainty(predict_nonlinear, n_retrains=5).fit(X, Y)
    explainer = ExplanationUncertainty(
        predict_nonlinear, feature_names=list("abcd"), feature_groups={"g": ["b", "d"]}
    )
    assert list(explainer.fit(X).explain(ROWS).feature_names) == ["a", "g", "c"]
