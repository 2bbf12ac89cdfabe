"""Timing benchmarks on synthetic tables, which need no data files."""
