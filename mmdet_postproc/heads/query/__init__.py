"""Heads that predict a box for each learned query: the DETR family."""
