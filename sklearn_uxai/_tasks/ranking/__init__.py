"""Procedures that verify the ranks of features from samples of a game."""
