"""Cross-validation and decision thresholds. Start with `cross_validation.py`."""
