"""The two ensembles, and the members of any fitted model."""
