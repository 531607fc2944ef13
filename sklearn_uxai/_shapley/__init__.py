"""The Shapley value algorithms that attributions, rankings and quality metrics share."""
