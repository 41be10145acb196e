"""Exports a classifier with fixed labels as one ONNX file or TensorRT plan, which runs without dop-rt."""
