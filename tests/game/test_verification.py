"""Decomposed models are verified on masked rows between each explained row and the background."""

import numpy as np
import pandas as pd
import pytest
from category_encoders import TargetEncoder
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from sklearn_uxai._models.scikit_learn import wrappers
from tests.reference import enumerate_shapley_values, explain_model


@pytest.mark.parametrize("is_treated_as_sum", [False, True])
@pytest.mark.parametrize("background_name", ["one row", "one class"])
def test_hard_voting_equals_enumeration(background_name, is_treated_as_sum, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 4))
    y = ((X[:, 0] > 0.3) & (X[:, 1] + X[:, 2] > 0)).astype(int)
    trees = [(str(i), DecisionTreeClassifier(max_features=2, random_state=i)) for i in range(3)]
    model = VotingClassifier(trees, voting="hard").fit(X, y)
    if is_treated_as_sum:  # only verification can detect this incorrect decomposition
        summands = [((), tree, 1 / 3) for tree in model.estimators_]
        monkeypatch.setattr(
            wrappers, "get_summands", lambda estimator: summands if estimator is model else []
        )
    background = np.zeros((1, 4)) if background_name == "one row" else X[X[:, 0] < -0.5][:50]
    rows = X[y == 1][:20]
    expected = enumerate_shapley_values(model.predict, rows, background)
    np.testing.assert_allclose(explain_model(model, rows, background).values, expected, atol=1e-9)


class CombiningEncoder(OneHotEncoder):
    """Has the structure of a column-wise step, but multiplies two features' indicators."""

    def transform(self, X):
        encoded = super().transform(X)
        encoded[:, 0] *= encoded[:, 2]
        return encoded


@pytest.mark.parametrize(
    "encoder",
    [
        TargetEncoder(cols=["shop"], composite_cols=[("shop_type", "shop")]),
        CombiningEncoder(sparse_output=False),
    ],
    ids=lambda encoder: type(encoder).__name__,
)
def test_encoder_that_combines_columns_equals_enumeration(encoder):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"shop": rng.choice(["p", "q"], 200), "shop_type": rng.choice(["u", "v"], 200)}
    )
    is_first_shop = X.shop == "p"
    y = is_first_shop * 1.0 + 2 * (X.shop_type == "u") * is_first_shop + rng.normal(size=200) / 10
    model = make_pipeline(encoder, LinearRegression()).fit(X, y)
    rows = X.drop_duplicates()
    for index in range(len(rows)):
        background = rows[index : index + 1]
        expected = enumerate_shapley_values(model.predict, rows, background)
        np.testing.assert_allclose(
            explain_model(model, rows, background).values, expected, atol=1e-9
        )
