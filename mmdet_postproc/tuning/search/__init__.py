"""Step 2: find the setting that does best on held-out images."""
