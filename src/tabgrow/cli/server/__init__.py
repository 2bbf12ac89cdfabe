"""The HTTP server. Start with `app.py`."""
