"""Fusing COCO result files. Imports no mm* package."""
