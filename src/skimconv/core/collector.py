"""Python's garbage collector, one full pass of which over PyTorch's objects takes 0.1 s."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For importing and planning, whose many lasting objects would set off such a pass."""
    if was_enabled := gc.isenabled():  # or another thread's `enable` might be undone for good
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
