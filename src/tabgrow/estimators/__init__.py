"""The public estimators. Start with `base.py`."""
