"""The stages of `fit`, which produce the fitted models and a `FittedState`."""
