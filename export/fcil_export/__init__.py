"""Turning a network into one verified ONNX file."""
