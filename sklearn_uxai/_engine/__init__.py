"""The fitted state, the engine that is rebuilt from it, and batched execution of tasks."""
