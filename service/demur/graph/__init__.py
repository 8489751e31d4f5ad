"""Edits of ONNX graphs, and the runner that executes the result."""
