"""The experiments of "TabPFN Unleashed" (BETA). Start with `variants.py`."""
