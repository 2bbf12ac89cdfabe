"""Hashed n-grams, and the features that they give a text column."""
