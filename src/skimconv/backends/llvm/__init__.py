"""CPU kernels, written in Python and compiled with LLVM."""

from skimconv.core.failure import KernelError
from skimconv.jit import cache, compiler, threads
from skimconv.jit.code import Code
from skimconv.jit.target import current_target


def describe() -> dict[str, str]:
    """What the kernels run on, for people."""
    target, pool, folder = current_target(), threads.pool(), cache.folder()
    sizes = [status.st_size for status in cache.files().values()]
    held = f"{len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of {cache.MAX_BYTES >> 20} MiB"
    try:
        compiler.load(compiler.emit_object(Code(target).module(), target.cpu))
    except KernelError as error:
        return {"CPU": f"plain PyTorch, since {error}"}
    return {
        "CPU": f"{target.cpu.name} ({target.cpu.triple})",
        "Vectors": f"{target.machine.name}, {8 * target.machine.vector_bytes} bits",
        "Thread pool": pool.name if pool else "none found: kernels run on one thread",
        "Cache": f"{folder} ({held})" if folder else "off",
    }
