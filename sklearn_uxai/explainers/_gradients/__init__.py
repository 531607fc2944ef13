"""Gradients of models, integrated along straight paths."""
