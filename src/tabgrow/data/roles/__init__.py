"""Infer each column's role from its values and its name."""
