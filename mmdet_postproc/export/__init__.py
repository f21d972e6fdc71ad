"""Exporting a detector and its post-processing as one ONNX graph. See ``api.export``."""
