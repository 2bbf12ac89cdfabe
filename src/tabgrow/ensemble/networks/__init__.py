"""Multilayer perceptrons as members. They lower the error on tables with little noise."""
