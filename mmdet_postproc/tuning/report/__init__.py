"""Step 3: the files and the words that present a result."""
