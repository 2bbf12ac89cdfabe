"""Fit a model from its training data, and edit that data. Start with `fit.py`."""
