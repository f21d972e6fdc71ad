"""A detector as one ONNX graph. ``graph`` has the stages, and ``api`` the command's flow."""
