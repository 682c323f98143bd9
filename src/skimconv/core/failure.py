"""The one failure that "auto" survives: a kernel cannot be compiled or linked."""

import contextlib
from collections.abc import Iterator


class KernelError(RuntimeError):
    """That kernel has not run, but earlier ones of the same call may have."""

    def __init__(self, message: str, backend: str = "llvm") -> None:
        super().__init__(message)
        self.backend = backend


def kernel_error(what: str, cause: Exception, backend: str = "llvm") -> KernelError:
    return KernelError(f"{what} ({type(cause).__name__}: {str(cause).strip()})", backend)


@contextlib.contextmanager
def as_kernel_error(what: str) -> Iterator[None]:
    """Only around calls of llvmlite, so that no error of ours or of the user's becomes one."""
    try:
        yield
    except (KernelError, MemoryError):  # memory may be there again for the next call
        raise
    except Exception as error:
        raise kernel_error(what, error) from error
