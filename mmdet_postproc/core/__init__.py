"""Post-processing on plain arrays. Nothing in here imports an mm* package."""
