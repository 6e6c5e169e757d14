"""A bundle as an ONNX model."""
