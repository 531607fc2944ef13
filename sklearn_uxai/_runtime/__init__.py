"""Threads, memory limits, seeds, signals, optional imports and parameter validation."""
