"""The result file format, frame serialization, and migrations of stored data."""
