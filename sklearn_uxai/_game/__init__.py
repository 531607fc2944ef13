"""The cooperative game: members, their output, a background, and groups of columns."""
