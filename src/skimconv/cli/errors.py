"""Failures that the user can mend. They are reported in one line, without a traceback."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CommandError(Exception):
    """A command cannot do what was asked; the message says what is wrong."""


def reason(error: Exception) -> str:
    """An error's own words, without the number and file name that `OSError` adds."""
    return str(getattr(error, "strerror", None) or error)


def check_has_content(path: Path) -> None:
    """Raise `OSError` or `ValueError` unless `path` is a file with something in it."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size == 0:
        raise ValueError("the file is empty")


@contextmanager
def errors_of_reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {path}: {reason(error)}") from error


@contextmanager
def errors_of_user_code(failure: str) -> Iterator[None]:
    """Report whatever is raised as `failure`, followed by the error's type and first line."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        summary = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        raise CommandError(f"{failure}: {summary.removesuffix(': ')}") from error
