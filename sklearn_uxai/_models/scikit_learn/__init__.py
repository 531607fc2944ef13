"""The adapter for scikit-learn, and its extractors."""
