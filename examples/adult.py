"""
Error bars on raw census data
=============================

Thirty XGBoost models explain every test row of UCI Adult (Becker and Kohavi), on its
twelve original columns, with strings and missing values left as they are.

Usage: ``python examples/adult.py path/to/adult.csv``
"""

import sys
import time

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier

if len(sys.argv) != 2:
    sys.exit(__doc__)
table = pd.read_csv(sys.argv[1])
X_train, X_test, y_train, y_test = train_test_split(
    table.iloc[:, :-1], table.iloc[:, -1], test_size=0.2, random_state=0
)

preprocessor = make_column_transformer(
    (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    remainder="passthrough",
)
model = make_pipeline(preprocessor, XGBClassifier())
ensemble = UncertainEnsembleClassifier(model, n_jobs=2, random_state=0).fit(X_train, y_train)
print(f"Accuracy: {ensemble.score(X_test, y_test):.3f}")

explainer = ExplanationUncertainty(FrozenEstimator(ensemble), n_jobs=2, random_state=0)
explainer.fit(X_train)
start_time = time.perf_counter()
attributions = explainer.explain(X_test)
print(f"{attributions} took {time.perf_counter() - start_time:.1f} s")
print(
    f"Stability {attributions.stability:.2f}; {attributions.uncertain.mean():.1%} of rows uncertain"
)
print(attributions[0].to_frame().iloc[:, :7].to_string(float_format="{:.3f}".format))
attributions.plot(row=0).figure_.savefig("adult.png", dpi=150)
