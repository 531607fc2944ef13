"""Library-independent representations of models: trees, coefficients, layers, support vectors."""
