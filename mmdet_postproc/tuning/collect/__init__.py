"""Step 1: put candidates and ground truth into a store."""
