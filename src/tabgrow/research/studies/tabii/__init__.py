"""The experiments of "Tabular Incremental Inference" (TabII). Start with `experiment.py`."""
