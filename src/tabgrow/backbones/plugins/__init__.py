"""Third-party in-context transformers as backbones. Start with `transformer.py`."""
