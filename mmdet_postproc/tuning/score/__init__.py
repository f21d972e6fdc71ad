"""What the search measures with: run a setting over the store, match it, and score it."""
