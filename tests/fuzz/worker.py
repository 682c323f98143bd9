"""The child process: runs a range of cases, and tells the supervisor of each in lines of JSON."""

import faulthandler
import gc
import json
import os
import sys
import traceback

import torch

import skimconv as sc
from fuzz import blocks, convolutions, files, pooling, quantized, saved, schemas, sparse, wrappers
from fuzz.arena import ARENA
from fuzz.draw import Draw
from fuzz.operands import guarded_results
from skimconv.jit.target import use_target
from support.algorithms import NAMES, preferring
from support.kernels import kernels_launched
from support.scratch import guarded_scratch

# With how often each is drawn.
KINDS = {
    convolutions.dense: 26,
    convolutions.winograd: 3,
    convolutions.depthwise: 14,
    convolutions.pruned: 14,
    convolutions.huge_pruned: 3,
    pooling.sliding: 8,
    pooling.adaptive: 3,
    blocks.blocks: 7,
    sparse.sparse_conv: 11,
    sparse.sparse_pool: 4,
    saved.saved: 7,
}
MODEL_KINDS = {wrappers.graph: 15, wrappers.arithmetic: 1, quantized.layer: 4}
FILE_KINDS = {schemas.one_operator: 25, files.forged: 20, files.damaged: 4, files.intact: 1}
_MODEL_MIX = {"llvm": 3, "auto": 5, "torch": 2}
_MIX = {"llvm": 8, "auto": 1, "torch": 1}
_THREADS = (2, 1, 3, 2, 1, 2, 5)
_HUNG_AFTER_SECONDS = 300
_MOST_BYTES_FOR_FILES = 8 << 30  # so that a file which gets past the limits fails by itself


def run_case(number, backend, subject):
    draw = Draw(number)
    kind = draw.weighted({"calls": KINDS, "models": MODEL_KINDS, "files": FILE_KINDS}[subject])
    mixed = draw.weighted(_MIX if subject == "calls" else _MODEL_MIX)
    threads = _THREADS[number // 50 % len(_THREADS)]  # a change rebuilds PyTorch's pools
    backend = mixed if backend == "mix" else backend
    # Estimates alone would leave most algorithms idle on problems this small.
    preferred = [name for name in NAMES if draw.chance(0.2)] if draw.chance(0.7) else []
    draw.note(preferred=preferred)
    draw.note(kind=kind.__name__, backend=backend, threads=threads, target=draw.target.machine.name)
    torch.default_generator.manual_seed(number)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    ARENA.reclaim()
    try:
        with sc.backend(backend), use_target(draw.target), kernels_launched() as kernels:
            with guarded_results(draw.side()), preferring(*preferred):
                outcome = kind(draw)
    except Exception:  # noqa: BLE001
        return {"error": f"{draw.notes}\n{traceback.format_exc()}"}
    return {"kind": outcome or kind.__name__, "kernels": sorted(kernels)}


def main():
    start, stop, backend, subject = sys.argv[1:]
    # Whatever else prints must not get among the messages.
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if subject == "files" and sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if most == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES_FOR_FILES, most))
    faulthandler.enable()
    gc.freeze()  # or each full collection walks all of PyTorch
    gc.set_threshold(20_000)
    with guarded_scratch():
        for number in range(int(start), int(stop)):
            print(json.dumps({"started": number}), file=messages)
            faulthandler.dump_traceback_later(_HUNG_AFTER_SECONDS, exit=True)
            print(json.dumps(run_case(number, backend, subject)), file=messages)


if __name__ == "__main__":
    main()
