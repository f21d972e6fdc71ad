"""The stages that follow decoding, one module each. ``order`` lists them."""
