"""Step 1: run the network once, and store its candidates with the ground truth."""
