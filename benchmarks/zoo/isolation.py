"""Calls in new processes: a first call is then truly the first, and a crash ends only itself."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def in_new_process(call: Callable[[], T], log: Path | None, **environment: str) -> T:
    """What it prints is appended to `log`, if there is one, since exporters are talkative."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _start, (log, environment)) as process:
        return process.submit(call).result()


def _start(log: Path | None, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    if log is None:
        return
    with log.open("a") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
