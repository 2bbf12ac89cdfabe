"""Export a compact model as one ONNX file. Start with `export.py`."""
