"""A progress bar that does not disturb what is being timed."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_DRAWINGS = 0.2


class Bar(contextlib.AbstractContextManager["Bar"]):
    """On standard error. It is drawn between frames: a thread would take the timed code's turn."""

    def __init__(self, is_shown: bool) -> None:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True, quiet=not is_shown)
        self._progress = Progress(console=console, auto_refresh=False, disable=not is_shown)
        self._task = self._progress.add_task("", total=None)
        self._drawn = 0.0

    def __enter__(self) -> "Bar":
        self._progress.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._progress.update(self._task, description="Swept")
        else:  # in a log, the error should stand alone
            self._progress.console.quiet |= not self._progress.console.is_terminal
        self._progress.stop()

    def expect(self, total: int) -> None:
        self._progress.update(self._task, total=total)

    def over(self, frames: Iterable[T], description: str) -> Iterator[T]:
        self._progress.update(self._task, description=description)
        for each in frames:
            if (now := time.monotonic()) > self._drawn + _SECONDS_BETWEEN_DRAWINGS:
                self._progress.refresh()
                self._drawn = now
            yield each
            self._progress.advance(self._task)
