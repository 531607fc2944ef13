"""The HTML report, which depends on results only."""
