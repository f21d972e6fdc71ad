"""The errors that a user can mend. The command line prints them as one line."""


class InputError(ValueError):
    """A file or an array that cannot be used."""


class OptionError(InputError):
    """A setting that is unknown, out of range or without a meaning where it stands."""
