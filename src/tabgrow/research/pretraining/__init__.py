"""Pretrain the built-in backbone and the discriminant network on synthetic tables."""
