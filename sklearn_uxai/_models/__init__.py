"""One adapter for each model library, and the representations that they extract from models."""
