"""The method of "Tabular Incremental Inference" (TabII). Its entry point is in `training.py`.

Section and equation numbers in this package refer to that paper.
"""
