"""Selection and decoding as tensor operations, for tracing and export."""
