"""Building blocks of the tensor forms of the stages. Only tracing imports these, and torch."""
