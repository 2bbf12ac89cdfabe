"""Pretraining, benchmarks and the papers' experiments. Fitting and prediction import none of it."""
