"""The same cases on a GPU, where every peer is PyTorch and only `gpu_must` is a target."""

from dataclasses import replace

from benchmarks.case import Case, Mean
from benchmarks.rows.models import PEERS
from benchmarks.rows.sparse import PLAIN, SPCONV


def on_gpu(case: Case) -> Case:
    label = case.label.replace(PEERS, "against Torch").replace(SPCONV, PLAIN)
    label = label.partition(" (missing: ")[0]
    mean = Mean(case.mean.label) if case.mean else None
    return replace(case, label=label, must=case.gpu_must, goal=None, mean=mean)
