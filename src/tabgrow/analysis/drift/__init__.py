"""Detect distribution shift against the training rows. Start with `detection.py`."""
