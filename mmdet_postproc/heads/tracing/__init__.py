"""What a head does under a tracer: selection and decoding as tensor operations."""
