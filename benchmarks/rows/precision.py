"""Q: ResNet-50 in int8 and in bfloat16, against the best runtime at the same precision."""

from dataclasses import replace

from benchmarks.case import Case, DotProduct, Target
from benchmarks.workloads import networks
from benchmarks.workloads.low_precision import Bfloat16, Int8
from benchmarks.workloads.networks import Model
from benchmarks.workloads.runtimes import describe_missing

DENSE = Model(networks.resnet_50, (1, 3, 224, 224))
SCATTERED = replace(DENSE, patterns="pruned/resnet50_90.npz")
RUNS = replace(DENSE, pruned_runs=0.9)

_INT8 = [
    ("dense", DENSE, 0.85, 1.2),
    ("90% scattered zeros", SCATTERED, 1.3, 2),
    ("90% zeros in runs of four", RUNS, 2.3, 4.5),
]

Q1 = [
    Case(
        "Q1",
        f"int8 ResNet-50, {name}{describe_missing('ONNX Runtime', 'OpenVINO')}",
        Int8(model),
        must=Target(must),
        goal=Target(goal),
        judged_if=DotProduct("int8"),
    )
    for name, model, must, goal in _INT8
]

Q1_OVER_FLOAT32 = [
    Case(
        "Q1",
        f"int8 against our own float32, {name}",
        Int8(model, against_float32=True),
        must=Target(1),
        judged_if=DotProduct("int8", is_present=False),
    )
    for name, model, _, _ in _INT8
]

Q2 = [
    Case(
        "Q2",
        f"bfloat16 ResNet-50, {name}{describe_missing('OpenVINO')}",
        Bfloat16(model),
        must=Target(must),
        goal=Target(goal),
        judged_if=DotProduct("bfloat16"),
    )
    for name, model, must, goal in [
        ("dense", DENSE, 0.9, 1.3),
        ("90% scattered zeros", SCATTERED, 2.2, 4),
    ]
]

CASES = (*Q1, *Q1_OVER_FLOAT32, *Q2)
