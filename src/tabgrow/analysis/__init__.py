"""Cross-validation, drift detection, explanations and HTML reports."""
