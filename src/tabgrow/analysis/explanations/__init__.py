"""Permutation importance, Shapley values and influential training rows."""
