"""Backbones that wrap another backbone, and transform its inputs and outputs."""
