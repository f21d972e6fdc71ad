"""Heads that predict a box for each prior of a feature map."""
