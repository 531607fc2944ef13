"""Searches for small changes to a row after which the members meet a goal."""
