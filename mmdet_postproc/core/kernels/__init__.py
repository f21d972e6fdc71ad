"""The compiled loops. They trust their arguments: the modules of ``core`` check them."""
