"""Step 2: select the setting with the best cross-validated score."""
