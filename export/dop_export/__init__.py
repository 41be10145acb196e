"""Export a torch module to a validated ONNX file or a TensorRT plan."""
