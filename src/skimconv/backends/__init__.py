"""The algorithms of each backend, and the switch between them."""

import contextlib
import contextvars
from collections.abc import Iterator

BACKENDS = ("auto", "llvm", "triton", "torch")

_chosen = contextvars.ContextVar("backend", default="auto")


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(
            f"backend is {name!r}, but must be one of {', '.join(BACKENDS)}: llvm has the kernels "
            "for CPUs and triton those for GPUs"
        )


def current_backend() -> str:
    return _chosen.get()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose who computes, for this thread or task, until the `with` block ends.

    "llvm" runs skimconv's CPU kernels or raises, and "triton" likewise its GPU kernels. "torch"
    runs plain PyTorch on any device, and "auto", the default, takes whichever is faster for each
    call. In eager mode a backward pass uses the backend of its forward pass.
    """
    check_backend(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)
