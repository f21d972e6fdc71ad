"""Errors caused by the user's input. The command line prints them without a traceback."""


class InputError(ValueError):
    """A file or an array that cannot be used."""


class OptionError(InputError):
    """A setting that is unknown, out of range or not applicable where it is used."""
