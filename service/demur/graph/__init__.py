"""Edits of ONNX graphs. Only export needs them."""
