"""Describes the work that a step did."""

import math
from collections.abc import Sequence

from skimconv.models.graph import Conv, Node, Value
from skimconv.models.profiling.report import Layer
from skimconv.models.runtime.steps import Step


def global_causes(nodes: Sequence[Node], backward: bool) -> dict[Value, str]:
    """The nearest global operation that needs, or else feeds, all of each value that has one."""
    causes: dict[Value, str] = {}
    for node in nodes[::-1] if backward else nodes:
        sources, targets = ([node.output], node.inputs)[:: 1 if backward else -1]
        cause = next((causes[each] for each in sources if each in causes), None)
        if node.is_global:
            cause = f"{node.name} ({node.origins[-1][1]})" if node.origins else node.name
        if cause is not None:
            causes |= dict.fromkeys(targets, cause)
    return causes


def described(step: Step, computed: float, note: str, seconds: float, dense: float) -> Layer:
    node, density, whole, done = step.node, None, 0, 0
    if isinstance(node, Conv):
        geometry, kept = node.geometry, int(node.weight.count_nonzero())
        narrow = geometry.input_shape if geometry.transposed else geometry.output_shape
        positions, density = node.output.shape[0] * math.prod(narrow), kept / node.weight.numel()
        whole = positions * node.weight.numel()
        done = round(computed * (positions * kept if step.route == "pruned" else whole))
    return Layer(
        name=node.name,
        operations=tuple(operation for _, operation in node.origins),
        route=step.route,
        reason=f"{step.reason}; {note}" if note else step.reason,
        density=density,
        computed=computed,
        multiply_adds=done,
        skipped_multiply_adds=whole - done,
        seconds=seconds,
        dense_seconds=dense,
    )
