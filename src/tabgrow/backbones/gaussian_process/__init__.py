"""The built-in backbone. Start with `network.py`; docs/backbone.md has the mathematics.

R&W is Rasmussen and Williams, Gaussian Processes for Machine Learning. As in PyTorch, a function
whose name ends in an underscore overwrites its input. The numeric constants applied to a network's
inputs and outputs bring them near unit scale; changing one requires pretraining again.
"""
