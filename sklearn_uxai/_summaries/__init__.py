"""Statistics and label formatting that results, plots and the report share."""
