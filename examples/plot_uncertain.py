"""
Uncertainty attributions and counterfactuals
============================================

Retrained models agree on most diagnoses. This example explains the one with the highest
prediction variance, and finds changes that would make it certain.
"""

from lightgbm import LGBMClassifier
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from sklearn_uxai import ExplanationUncertainty

data = load_breast_cancer(as_frame=True)
X = data.data.filter(like="worst")
y = data.target_names[data.target]
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

model = LGBMClassifier(n_estimators=50, verbose=-1)
explainer = ExplanationUncertainty(model, random_state=0).fit(X_train, y_train)
attributions = explainer.explain(X_test)
row_index = attributions.prediction_variance.argmax()
attributions.plot(row_index, kind="uncertainty")

# %%
# With these changes the models would agree. This describes the models and is not medical advice.

counterfactuals = explainer.counterfactuals(X_test)
print(counterfactuals[row_index].to_frame().iloc[:, :6].to_string())
counterfactuals.plot(row_index)
