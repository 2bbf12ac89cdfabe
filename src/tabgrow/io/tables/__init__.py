"""Read and write table files. The entry points are `reading.py` and `writing.py`."""
