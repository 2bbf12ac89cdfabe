"""Evaluate tabgrow and baseline models on the same splits of a directory of tables."""
