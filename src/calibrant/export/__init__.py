"""A bundle as an ONNX model. Each module restates its NumPy twin, and the tests compare the two."""
