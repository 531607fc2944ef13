"""Displays, which depend on results only."""
