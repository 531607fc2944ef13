"""
From a raw frame to a table and figures for a paper
===================================================

This example estimates feature importance, dependence, subgroup effects and interactions for
diabetes progression. Every interval accounts for sampling both the patients and the training set.
"""

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.datasets import load_diabetes

from sklearn_uxai import ExplanationUncertainty, StableSelector

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X = X.set_axis(
    ["age", "sex", "BMI", "pressure", "TC", "LDL", "HDL", "TC/HDL", "TG", "glucose"], axis=1
)
X["sex"] = X["sex"].map({1: "group 1", 2: "group 2"}).astype("category")
X["random numbers"] = np.random.default_rng(0).random(len(X))
model = LGBMRegressor(n_estimators=60, num_leaves=4, min_child_samples=10, verbose=-1)

explainer = ExplanationUncertainty(model, feature_groups="auto", random_state=0).fit(X, y)
attributions = explainer.explain_out_of_bag(X)  # each patient, by models trained without them
importance = attributions.importance()
print(importance.to_frame().round(2).to_string())  # or .to_latex()
importance.plot()

# %%
# The interval of the random column starts at zero. Strongly associated columns were grouped, so
# that attribution cannot shift between them. The next plots show every patient's attributions, and
# then those of one feature.

attributions.plot(kind="beeswarm")

# %%

attributions.plot(feature="BMI", by="sex")

# %%
# With 442 patients, few interactions are statistically significant.

explainer.explain_interactions(X).plot(max_features=6)

# %%
# These features improve the predictions given all the others, at a false discovery rate of 10%.

selector = StableSelector(model, feature_groups="auto", random_state=0).fit(X, y)
print(selector.get_feature_names_out())
