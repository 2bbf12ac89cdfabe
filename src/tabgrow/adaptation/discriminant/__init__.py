"""The default adaptation method, `method="auto"`. Its entry point is in `fitting.py`."""
