"""Evaluation for the search: run a setting over the store, match it to the truth, and score it."""
