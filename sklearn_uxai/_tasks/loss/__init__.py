"""Attributions of each row's loss."""
