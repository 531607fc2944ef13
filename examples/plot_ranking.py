"""
Verified feature rankings
=========================

With ``over="sampling"``, the ranks of this ensemble's exact values are all verified. With
``over="data"``, fewer are, because they must also be correct for the average model over new
training sets.
"""

from sklearn.datasets import load_diabetes
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split

from sklearn_uxai import StableRanker, UncertainEnsembleRegressor

X, y = load_diabetes(return_X_y=True, as_frame=True)
X_train, X_test, y_train, _ = train_test_split(X, y, test_size=50, random_state=0)
ensemble = FrozenEstimator(
    UncertainEnsembleRegressor(Ridge(), random_state=0).fit(X_train, y_train)
)

rankings = [
    StableRanker(ensemble, k=4, over=over).fit(X_train).explain(X_test)
    for over in ("sampling", "data")
]
for ranking in rankings:
    print(ranking)
    ranking.plot(row=rankings[1].n_verified.argmax())
