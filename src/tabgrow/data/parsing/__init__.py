"""Parse numbers, units and dates, and infer which of them a column holds."""
