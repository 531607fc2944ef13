"""Shapley interaction values of pairs of features."""
