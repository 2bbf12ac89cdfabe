"""The compact model: a small student network that is distilled from a full model, its teacher.

Only `training/` may import PyTorch or scikit-learn.
"""
