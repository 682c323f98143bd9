"""Failures that the user can mend. They are reported in one line, without a traceback."""

import importlib
import json
import shlex
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

# Extra in pyproject.toml: the module that it provides, the library's name, and what it is for.
_EXTRAS = {
    "video": ("av", "PyAV", "reading a video"),
    "image": ("PIL.Image", "Pillow", "reading an image"),
    "plot": ("matplotlib", "Matplotlib", "--plot"),
    "onnx": ("onnx", "onnx", "reading an ONNX file"),
}


class CommandError(Exception):
    """A command cannot do what was asked; the message says what is wrong."""


def warn(message: str) -> None:
    print("skimconv: warning:", *message.splitlines(), file=sys.stderr)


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


def require_extra(extra: str) -> None:
    """Raise, with the command that installs it, unless the extra can be imported."""
    module, library, purpose = _EXTRAS[extra]
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise CommandError(
            f"{purpose} needs {library}, from the '{extra}' extra: {_install_command(extra)}"
        ) from error


def _install_command(extra: str) -> str:
    """The pip command that adds `extra` to this copy of skimconv, in this environment."""
    from urllib.request import url2pathname  # Slow to import, and needed only here.

    pip = [sys.executable, "-m", "pip", "install"]
    origin = json.loads(_origin_record() or "{}")
    if "dir_info" in origin:
        project = Path(url2pathname(urlsplit(origin["url"]).path))
        if project.is_dir():
            editable = ["--editable"] if origin["dir_info"].get("editable") else []
            return _for_the_shell([*pip, *editable, f"{project}[{extra}]"])
    # pip finds that skimconv itself is installed, and fetches the extra alone.
    return _for_the_shell([*pip, f"skimconv[{extra}]"])


def _for_the_shell(words: list[str]) -> str:
    if sys.platform == "win32":  # Its prompt knows no single quotes.
        return " ".join(f'"{word}"' if " " in word else word for word in words)
    return shlex.join(words)


def _origin_record() -> str | None:
    """The installer's note of where skimconv came from (PEP 610)."""
    try:
        return metadata.distribution("skimconv").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
