"""What the commands show: tables of facts, and plots that are saved whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table

from skimconv.cli.errors import CommandError, reason, require_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_SUFFIXES = (".png", ".pdf", ".svg")


def fact_table(facts: Mapping[str, str]) -> Table:
    """Labels beside their values."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts.items():
        table.add_row(label, value)
    return table


def check_plot_destination(path: Path, source: Path | None) -> None:
    """Raise now if saving would fail after the work, or would overwrite the command's input."""
    require_extra("plot")
    with _errors_of_writing(path):
        if path.suffix.lower() not in _PLOT_SUFFIXES:
            raise ValueError(f"its suffix must be one of {', '.join(_PLOT_SUFFIXES)}")
        if path.exists():
            if not path.is_file():
                raise ValueError("it is not a regular file")
            if source and source.exists() and path.samefile(source):
                raise ValueError("it is the input file")
            if not os.access(path, os.W_OK):
                raise ValueError("the file is read-only")
        with _staged(path.resolve()) as trial:
            trial.touch()


def save_plot(figure: "Figure", path: Path) -> None:
    """Write the whole picture, or leave what was there."""
    with _errors_of_writing(path), _staged(path.resolve()) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=120)
        draft.replace(path.resolve())


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A temporary name on the same file system, from which a rename to `path` is atomic."""
    # Not `tempfile`, which on Windows tries two billion names in a folder that refuses all.
    folder = path.with_name(f".skimconv-{secrets.token_hex(8)}")
    folder.mkdir(0o700)
    try:
        yield folder / path.name
    finally:
        shutil.rmtree(folder)


@contextmanager
def _errors_of_writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot write the plot to {path}: {reason(error)}") from error
