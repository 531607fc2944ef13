"""Monte Carlo estimators of Shapley values."""
