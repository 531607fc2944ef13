"""The scikit-learn estimators, which validate and delegate."""
