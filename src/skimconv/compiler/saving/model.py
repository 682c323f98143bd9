"""The module inside a wrapper that has been loaded."""

import contextlib
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.tracing import Trace
from skimconv.compiler.named_inputs import NamedInputs
from skimconv.compiler.saving import typed
from skimconv.compiler.saving.calls import Call, call_of
from skimconv.compiler.saving.reading import Constants, parts_of, trace_of
from skimconv.compiler.saving.sizes import sized
from skimconv.compiler.structure import Structure, precision_of, split_arguments
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.operands.pruned import PrunedWeight

MOST_GRAPHS = 256
_KEPT_TRACES = 16
_MOST_LISTED = 8


class SavedModelError(ValueError):
    pass


class _Derived:
    """From a model's description and buffers. Copies and pickles start anew."""

    __slots__ = ("calls", "constants", "dense", "graphs", "marks", "traces")

    def __init__(self) -> None:
        self.marks: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def renew(self, description: str, tensors: Sequence[Tensor]) -> None:
        marks = [(id(x), x.device, x.is_inference() or private.version_of(x)) for x in tensors]
        if marks == self.marks:
            return
        self.graphs = typed(json.loads(description), list, "the graphs")
        if not 0 < len(self.graphs) <= MOST_GRAPHS:
            raise ValueError(f"it has {len(self.graphs)} graphs, but must have 1 to {MOST_GRAPHS}")
        self.calls, self.constants = [parts_of(x)[0] for x in self.graphs], Constants(tensors)
        self.traces: Cache[Hashable, Trace] = Cache(_KEPT_TRACES)
        self.dense: dict[int, Tensor] = {}
        self.marks = marks


class SavedModel(NamedInputs):
    """Its buffers are the file's tensors, by number. A call runs a graph in plain PyTorch.

    Pickles name this class, and hold `_graphs` in the format of files.
    """

    def __init__(self, graphs: str, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._graphs, self._derived, self.training = graphs, _Derived(), False
        for number, x in enumerate(tensors):
            self.register_buffer(str(number), x)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_derived": _Derived()})  # type: ignore[no-untyped-call]

    def contents(self) -> tuple[str, list[Tensor]]:
        return self._graphs, [*private.buffers_of(self).values()]

    def _current(self) -> _Derived:
        self._derived.renew(*self.contents())
        return self._derived

    def calls(self) -> list[Call]:
        return self._current().calls

    def check(self) -> None:
        """All that does not depend on the inputs."""
        derived = self._current()
        for graph in derived.graphs:
            trace_of(graph, derived.constants, torch.device("cpu"))

    def try_calls(self) -> None:
        """All that a first call checks, on inputs of the saved sizes."""
        derived, cpu = self._current(), torch.device("cpu")
        for graph, call in zip(derived.graphs, derived.calls, strict=True):
            pairs = zip(call.shapes, call.dtypes, strict=True)
            inputs = [torch.zeros(shape, dtype=dtype, device=cpu) for shape, dtype in pairs]
            sized(trace_of(graph, derived.constants, cpu), inputs)

    def traced(self, inputs: Sequence[Tensor], arguments: Structure) -> Trace:
        """Raises a `ValueError` unless a graph serves these inputs, and PyTorch accepts it."""
        derived, call = self._current(), call_of(precision_of(inputs), inputs, arguments)
        if (found := derived.traces.get(key := (call, *(x.device for x in inputs)))) is not None:
            return found
        number = next((n for n, each in enumerate(derived.calls) if each.serves(call)), None)
        if number is None:
            held = [*map(str, derived.calls[:_MOST_LISTED]), "and others"][: len(derived.calls)]
            raise SavedModelError(
                f"the inputs are {call}, but the saved model takes: {'; '.join(held)}. Before a "
                "wrapper is saved, call it once in each way in which it will be called"
            )
        device = inputs[0].device if inputs else torch.device("cpu")
        with as_value_error(f"the saved model cannot take {call}"), _unrecorded():
            trace = trace_of(derived.graphs[number], derived.constants, device)
            return derived.traces.put(key, sized(trace, inputs))

    def forward(self, *positional: Any, **named: Any) -> Any:
        inputs, arguments = split_arguments(*self.by_position(positional, named))
        trace, dense = self.traced(inputs, arguments), self._derived.dense
        for each in trace.constants.values():
            if isinstance(each, PrunedWeight) and id(each) not in dense:
                with _unrecorded():
                    dense[id(each)] = each.to_dense()  # once, since profiles time this as the peer
        constants = {name: dense.get(id(each), each) for name, each in trace.constants.items()}
        return trace.results.filled(trace._replace(constants=constants).run(inputs))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SavedModel":
        for dtype in {x.dtype for x in self.buffers()}:
            if (other := fn(torch.empty(0, dtype=dtype)).dtype) != dtype:
                raise TypeError(
                    f"a saved model keeps its dtypes, so {dtype} cannot become {other}: convert "
                    "the wrapper before saving it"
                )
        private.conversion_of(super())(fn)
        return self


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """An outer model's capture sees only the graph's own operators."""
    with private.without_dispatch_modes(), private.without_function_modes(), torch.no_grad():
        yield


@contextlib.contextmanager
def as_value_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SavedModelError(f"{what}: {reason[:500]}") from error
