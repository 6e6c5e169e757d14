"""Layer 4: files, models, the store, the registry, ONNX, reports and a project's folder."""
