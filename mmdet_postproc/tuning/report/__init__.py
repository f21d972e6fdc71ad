"""Step 3: the output files and the summary of a result."""
