"""Checking the values of a config. ``core.options`` and each stage parse their own keys with it."""
