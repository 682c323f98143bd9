"""Code reaches its constants by 32-bit offsets, so the linker must keep the two together."""

import sys

import pytest

from support.process import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux places mappings")
def test_an_address_space_whose_free_pages_lie_gigabytes_apart():
    """As in a process that has loaded CUDA's libraries and run for a while."""
    printed = run_python("""
        import ctypes, mmap, torch
        from skimconv.jit import compiler
        from skimconv.jit.kernel import kernel
        from skimconv.jit.types import F32

        libc = ctypes.CDLL(None)
        libc.mmap.restype, libc.munmap.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 2
        libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]

        def reserve(size):
            return libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

        def load_among_gaps(object_code, load=compiler.load):
            start = reserve(16 << 32)
            while reserve(mmap.PAGESIZE) > start:  # fill every gap above it
                pass
            for number in range(1, 16):
                libc.munmap(start + (number << 32), mmap.PAGESIZE)
            return load(object_code)

        @kernel
        def scale(b):
            x = b.pointer("x", F32)
            x[0] *= 2.5

        compiler.load, x = load_among_gaps, torch.ones(1)
        scale().launch(1, x=x)
        print(x.item())
    """)
    assert float(printed) == 2.5
