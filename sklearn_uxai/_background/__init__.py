"""Background selection, and the variance that sampling the background adds."""
