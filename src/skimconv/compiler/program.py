"""The executor under all three wrappers."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.utils import _pytree as pytree

from skimconv.backends.engines import engine
from skimconv.compiler import buffers
from skimconv.compiler.graph import Graph, Value
from skimconv.compiler.regions import Mode, Region
from skimconv.compiler.routes import step_of
from skimconv.compiler.steps import Gathered, Step
from skimconv.jit.chain import Chain, record

# Stands in for a step's call, to time or to label it.
Watcher: TypeAlias = Callable[..., Any]


class Program:
    """The caller keeps a dictionary of tensors by value, which `run` reads and extends."""

    def __init__(self, graph: Graph, backend: str, mode: Mode) -> None:
        self.graph, self.backend, self.engine = graph, backend, engine(backend)
        self.steps = [step_of(node, backend, mode) for node in graph.nodes]
        uses, is_kept = graph.uses(), mode is Mode.STREAM
        filling = {step.node.output: step for step in self.steps if step.fills}
        # The outputs that a kernel can write straight into the caller's tensor.
        self.direct = {
            value
            for value in graph.outputs
            if not is_kept and uses[value] == 1 and value in filling
            if not isinstance(filling[value], Gathered)
        }
        self._released = buffers.last_reads(self.steps, uses if is_kept else graph.outputs)
        has_cpu_kernels = backend in ("auto", "llvm")
        has_planar = has_cpu_kernels and mode is Mode.WHOLE
        planar = buffers.planar_values(self.steps) if has_planar else set()
        wanted = filling.keys() - self.direct
        self.buffers = buffers.allocated(self.steps, wanted, self._released, planar)
        self._storages = {each.untyped_storage().data_ptr() for each in self.buffers.values()}
        # A step between buffers launches the same every time, which spares it nearly all Python.
        self._unrecorded = {
            step
            for step in self.steps
            if has_cpu_kernels and step.constants
            if {step.node.output, *step.node.inputs} <= self.buffers.keys()
        }
        self._replays: dict[Step, Chain] = {}

    def start(self, inputs: Sequence[Tensor]) -> dict[Value, Any]:
        return self.buffers | dict(zip(self.graph.inputs, inputs, strict=True))

    def run(
        self,
        tensors: dict[Value, Any],
        regions: Mapping[Value, Region] | None,
        watcher: Watcher | None,
    ) -> None:
        """Compute the values that have a region, or with None all of them in full."""
        schedule = zip(self.steps, self._released, strict=True)
        is_chained = regions is None and watcher is None and not self._unrecorded
        for step, released in self._chained if is_chained else schedule:
            if isinstance(step, Chain):
                step()
            elif regions is None:
                self.run_step(step, tensors, None, watcher)
            elif step.node.output in regions:
                self.run_step(step, tensors, regions[step.node.output], watcher)
            for value in released:
                tensors.pop(value, None)

    @functools.cached_property
    def _chained(self) -> list[tuple[Step | Chain, list[Value]]]:
        """The steps and what each releases, with every run of recorded ones as one chain."""
        found: list[tuple[Step | Chain, list[Value]]] = []
        schedule = zip(self.steps, self._released, strict=True)
        for is_recorded, run in itertools.groupby(schedule, lambda each: each[0] in self._replays):
            if is_recorded:
                links = [link for step, _ in run for link in self._replays[step].links]
                found.append((Chain(links), []))
            else:
                found += run
        return found

    def run_step(
        self, step: Step, tensors: dict[Value, Any], region: Region, watcher: Watcher | None
    ) -> None:
        is_plain = region is None and watcher is None
        if is_plain and (replay := self._replays.get(step)) is not None:
            replay()
            return
        if region is not None and step.fills and region.share == 0:
            return
        node = step.node
        out = tensors[node.output] if step.fills else None
        operands: tuple[Any, ...] = out, *map(tensors.get, node.inputs)
        if is_plain and step in self._unrecorded:
            call = functools.partial(step, None, *operands)
            if links := record(call, operands, lambda: step.constants or ()):
                self._replays[step] = Chain(links)
            self._unrecorded.remove(step)
            return
        result = step(region, *operands) if watcher is None else watcher(step, region, *operands)
        if isinstance(result, Tensor):
            tensors[node.output] = result if step.fills else self._apart(result)
        else:
            tensors[node.output] = pytree.tree_map_only(Tensor, self._apart, result)

    def _apart(self, tensor: Tensor) -> Tensor:
        """A view of a buffer would change when the buffer is next used."""
        is_view = not tensor.is_sparse and tensor.untyped_storage().data_ptr() in self._storages
        return tensor.clone() if is_view else tensor
