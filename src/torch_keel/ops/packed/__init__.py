"""Products with weights that are kept in four or eight bits."""
