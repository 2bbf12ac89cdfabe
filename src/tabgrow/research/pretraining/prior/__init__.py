"""The prior: a distribution over synthetic tables with the statistics of real ones.

A table is a deterministic function of the generator's state, and the bundled weights were trained
on these exact tables. Reordering two random draws changes the table of every seed.
"""
