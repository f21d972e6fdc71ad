"""The stages in tensor operations that a tracer can record, and that ONNX has from opset 11.

``batch`` is the entry. Options are Python values, so a graph holds only the stages in force.
"""
