"""Failures that the user can mend. They are reported in one line, without a traceback."""


class CommandError(Exception):
    """A command cannot do what was asked; the message says what is wrong."""


def reason(error: Exception) -> str:
    """An error's own words, without the number and file name that `OSError` adds."""
    return str(getattr(error, "strerror", None) or error)
