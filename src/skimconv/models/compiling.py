"""`torch.compile(model, backend="skimconv")`, which finds this through an entry point."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from skimconv.compiler.capture.aliasing import has_plain_memory
from skimconv.compiler.capture.tracing import strided_copy
from skimconv.compiler.store import Store
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.layout import span
from skimconv.models.optimized import Optimized

_KEPT_MODELS = 32  # modules of one class share a graph


def backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Runs `graph` as `optimize` would, and in PyTorch where that would give something else."""
    return _Compiled(graph, examples).run


class _Bound(nn.Module):
    """A graph with copies of its weights, which Dynamo passes as arguments."""

    def __init__(self, run: Callable[..., Any], weights: dict[int, Tensor], floats: set[int]):
        super().__init__()
        self.run, self.floats = run, floats
        self.weights = {number: strided_copy(x) for number, x in weights.items()}

    def forward(self, *arguments: Any) -> Any:
        given = dict(enumerate(arguments)) | self.weights
        given |= {n: torch.tensor(given[n], dtype=torch.float64, device="cpu") for n in self.floats}
        return self.run(*given.values())


class _Entry(NamedTuple):
    bound: _Bound
    wrapper: Optimized


class _Compiled:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._graph, self._lock = graph, threading.Lock()
        given = [*enumerate(zip(graph.graph.find_nodes(op="placeholder"), examples, strict=True))]
        self._weights = [number for number, pair in given if _is_weight(*pair)]
        self._floats = {number for number, pair in given if _is_float(*pair)}
        self._entries: Cache[Hashable, _Entry] = Cache(_KEPT_MODELS)
        self._has_warned = False

    def run(self, *arguments: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if is_recorded or private.has_transforms() or private.has_dual_level():
            self._warn("gradients are wanted; call it under torch.no_grad()", UserWarning)
            return self._graph(*arguments)
        with self._lock, torch.no_grad():
            if (wrapper := self._wrapper({n: arguments[n] for n in self._weights})) is not None:
                given = dict(enumerate(arguments)) | dict.fromkeys(self._weights)
                given |= {number: arguments[number].item() for number in self._floats}
                request = wrapper._request(tuple(given.values()), {})
                if request.capture is not None:
                    return wrapper._answer_as_part(request)
                self._warn(request.outcome.failure, RuntimeWarning)
        return self._graph(*arguments)

    def _wrapper(self, weights: dict[int, Tensor]) -> Optimized | None:
        """None if the weights have just changed: capturing waits until they have settled."""
        key = tuple(map(id, weights.values()))
        entry = self._entries.get(key)
        if entry and all(map(_have_same_bits, weights.values(), entry.bound.weights.values())):
            return entry.wrapper
        is_first = entry is None and len(self._entries) < _KEPT_MODELS // 2
        graph = self._graph
        with torch.inference_mode(False):
            bound = _Bound(lambda *given: graph(*given), weights, self._floats)  # noqa: PLW0108
        wrapper = Optimized._as_part(bound, False, Store())
        self._entries.put(key, _Entry(bound, wrapper))
        return wrapper if is_first else None

    def _warn(self, reason: str, category: type[Warning]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"skimconv leaves a compiled graph to PyTorch: {reason}", category, 1)


def _is_weight(node: fx.Node, example: object) -> bool:
    """A wrong guess costs only time."""
    if not isinstance(example, Tensor) or not has_plain_memory(example):
        return False
    return isinstance(example, nn.Parameter) or "_buffers_" in node.name


def _is_float(node: fx.Node, example: object) -> bool:
    """With dynamic shapes, a Python float such as a norm's `eps` arrives as a tensor."""
    if not isinstance(example, Tensor) or _is_weight(node, example):
        return False
    is_number = example.is_cpu and (example.shape, example.dtype) == ((), torch.float64)
    return is_number and all(user.target == "item" for user in node.users)


def _have_same_bits(x: Tensor, kept: Tensor) -> bool:
    """A version counter would miss a write through `data`."""
    kinds = [(each.shape, each.stride(), each.dtype, each.device) for each in (x, kept)]
    if kinds[0] != kinds[1] or x.is_meta:
        return kinds[0] == kinds[1]
    count = span(x.shape, x.stride())
    lines = [each.detach().as_strided((count,), (1,)).view(torch.uint8) for each in (x, kept)]
    if lines[0].numel() % 8 == 0 and lines[0].storage_offset() % 8 == 0:
        lines = [each.view(torch.int64) for each in lines]  # eight times as fast
    return torch.equal(*lines)
