"""Adapt a fitted model to columns that it was not fitted on."""
