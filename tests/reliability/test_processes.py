"""Several processes, or threads, that compile and call at once; and one that dies meanwhile."""

import os
import signal

import pytest

from support.process import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# Forked before anything is compiled, a child is as new as a fresh interpreter, and starts sooner.
PREAMBLE = """
        import multiprocessing, os, resource, signal, torch, skimconv as sc
        from skimconv.jit import cache
        from skimconv.jit.kernel import statistics
        from support.kernels import check_kernel, new_kernel

        context = multiprocessing.get_context("fork")

        def exit_codes(*jobs):
            children = [context.Process(target=job, daemon=True) for job in jobs]
            for child in children:
                child.start()
            for child in children:
                child.join(120)
            return [child.exitcode for child in children]
"""


def test_two_processes_share_a_cache(tmp_path):
    """First they race to write the same files; then each also evicts what the other reads."""
    code = """
        together = context.Barrier(2)

        def work():
            for amount in range(12):
                together.wait(60)
                check_kernel(new_kernel(), amount)

        print(exit_codes(work, work), len(os.listdir(cache.folder())))
        for amount in range(12):
            check_kernel(new_kernel(), amount)
        print(statistics["compiled"])
        paths = list(cache.files())
        cache.MAX_BYTES = 2 * paths[0].stat().st_size
        paths[0].unlink()
        print(exit_codes(work, work), len(os.listdir(cache.folder())) <= 2)
    """
    printed = run_python(PREAMBLE + code, SKIMCONV_CACHE_DIR=str(tmp_path))
    assert printed.splitlines() == ["[0, 0] 12", "0", "[0, 0] True"]


def test_a_process_killed_while_writing_leaves_nothing_that_is_loaded(tmp_path):
    code = """
        def die_after_100_bytes():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            check_kernel(new_kernel())

        print(*exit_codes(die_after_100_bytes))
        for path, status in cache.files().items():
            print(path.suffix == ".kernel", status.st_size)
        for _ in range(2):
            check_kernel(new_kernel())
            print(statistics["compiled"])
    """
    printed = run_python(
        PREAMBLE + code, SKIMCONV_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1"
    )
    assert printed.splitlines() == [str(-signal.SIGXFSZ), "False 100", "1", "1"]


def test_data_loader_workers_convolve_after_the_parent_has_used_its_pool():
    code = """
        from support.cases import case

        class Checked(torch.utils.data.Dataset):
            def __getitem__(self, outputs):
                problem = case((24, 24), (3, 3), 16, outputs, padding=1)
                with sc.backend("llvm"):
                    return problem.check(mask=problem.mask()).shape[1]

        torch.set_num_threads(2)
        Checked()[16]
        options = {"num_workers": 2, "multiprocessing_context": context, "timeout": 120}
        loader = torch.utils.data.DataLoader(Checked(), None, sampler=[16, 5, 16, 3], **options)
        for _ in range(2):
            print(list(loader))
            Checked()[16]
    """
    assert run_python(PREAMBLE + code).splitlines() == ["[16, 5, 16, 3]"] * 2


def test_four_threads_call_and_compile_at_once():
    """Each meets every kind of kernel, and shares its pattern and its sites with the others."""
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from pool.checks import check_max
        from pruned.cases import LAYER
        from sparse.checks import check_conv, random_sparse
        from support.cases import case
        from support.tensors import integers

        dense, sites = case((24, 24), (3, 3), 8, 8), random_sparse((30, 30), 4)
        jobs = [
            lambda: dense.check_gradients(mask=dense.mask()),
            case((12, 12), (3, 3), 1, 1, groups=16).check,
            LAYER.check,
            lambda: check_conv(sites, integers(4, 4, 3, 3), stride=2),
            lambda: check_max(integers(1, 4, 8, 8), kernel_size=2),
        ]
        together = threading.Barrier(4)

        def work(first):
            together.wait()
            with sc.backend("llvm"):
                return len([job() for job in 2 * (jobs[first:] + jobs[:first])])

        sys.setswitchinterval(1e-4)
        with ThreadPoolExecutor(4) as pool:
            print(*pool.map(work, [0, 0, 2, 3]), statistics["compiled"] >= len(jobs))
    """
    assert run_python(PREAMBLE + code, SKIMCONV_CACHE_DIR="").split() == ["10"] * 4 + ["True"]
