"""The results that the estimators return: frozen dataclasses of arrays."""
