"""Optional dependencies, and how to install one that is missing."""

import importlib
import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from skimconv.cli.errors import CommandError

# Extra in pyproject.toml: the module that it provides, the library's name, and what it is for.
_EXTRAS = {
    "video": ("av", "PyAV", "reading a video"),
    "image": ("PIL.Image", "Pillow", "reading an image"),
    "plot": ("matplotlib", "Matplotlib", "--plot"),
}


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
            return shlex.join([*pip, *editable, f"{project}[{extra}]"])
    # pip finds that skimconv itself is installed, and fetches the extra alone.
    return shlex.join([*pip, f"skimconv[{extra}]"])


def _origin_record() -> str | None:
    """The installer's note of where skimconv came from (PEP 610)."""
    try:
        return metadata.distribution("skimconv").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
