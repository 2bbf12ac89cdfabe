"""Fit members on a table and combine their predictions."""
