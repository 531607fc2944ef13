"""One module or subpackage for each computation that users call."""
