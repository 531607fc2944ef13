"""
Thirty neural networks on raw census data
=========================================

Integrated Gradients and SmoothGrad explain an ensemble of skorch networks on UCI Adult
(Becker and Kohavi), on its twelve original columns.

Usage: ``python examples/adult_networks.py path/to/adult.csv``
"""

import sys
import time

import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier

if len(sys.argv) != 2:
    sys.exit(__doc__)
table = pd.read_csv(sys.argv[1])
X_train, X_test, y_train, y_test = train_test_split(
    table.iloc[:, :-1], table.iloc[:, -1], test_size=0.2, random_state=0
)

preprocessor = make_column_transformer(
    (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    remainder=StandardScaler(),
)
# The preprocessor is shared, so that every member's network has the same input width.
n_inputs = preprocessor.fit_transform(X_train).shape[1]
network = NeuralNetClassifier(
    nn.Sequential(
        nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    ),
    criterion=nn.CrossEntropyLoss,
    optimizer=torch.optim.Adam,
    lr=0.003,
    max_epochs=4,
    train_split=None,
    verbose=0,
)
ensemble = UncertainEnsembleClassifier(network, n_jobs=2, random_state=0)
model = make_pipeline(preprocessor, ensemble)
print(f"Accuracy: {model.fit(X_train, y_train).score(X_test, y_test):.3f}")

for method in ("integrated_gradients", "smoothgrad"):
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), explainer=method, n_jobs=2, random_state=0
    )
    explainer.fit(X_train)
    start_time = time.perf_counter()
    attributions = explainer.explain(X_test)
    print(f"{attributions} took {time.perf_counter() - start_time:.1f} s")
    print(attributions[0].to_frame().iloc[:, :7].to_string(float_format="{:.3f}".format))
