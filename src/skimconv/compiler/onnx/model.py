"""The module that an ONNX file becomes. It needs nothing of the `onnx` package."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.compiler.named_inputs import NamedInputs, advice_for
from skimconv.compiler.onnx.graph import Graph
from skimconv.compiler.onnx.running import Run
from skimconv.compiler.onnx.values import Array, Place

Shape = tuple[int | None, ...] | None


class OnnxModel(NamedInputs):
    """Takes the file's inputs by position or by name, and returns its outputs in order.

    Attributes:
        input_names, output_names: As in the file.
        input_shapes: As declared, with None for a dynamic axis or in place of an unknown rank.
            Other sizes are accepted wherever the graph can compute them, but no other batch
            size if the declared one is written into the graph.
        input_dtypes: Those of floats follow `to`.
    """

    _holds_batch = False  # whether the graph has the declared batch size written into it

    def __init__(
        self,
        input_names: Sequence[str],
        input_shapes: Sequence[Shape],
        input_dtypes: Sequence[torch.dtype],
        output_names: Sequence[str],
        opset: int,
    ) -> None:
        super().__init__()
        self.input_names, self.output_names = tuple(input_names), tuple(output_names)
        self.input_shapes, self._declared_dtypes = tuple(input_shapes), tuple(input_dtypes)
        self._opset, self._graph = opset, Graph((), (), ())
        self._on_host: dict[str, Array] = {}
        self._buffer_names: dict[str, str] = {}  # by value
        self._witnesses: dict[torch.dtype, str] = {}  # buffers that show what `to` has done
        self.constants = nn.Module()

    def fill(
        self,
        graph: Graph,
        on_host: Mapping[str, Array],
        buffer_names: Mapping[str, str],
        floats: Iterable[torch.dtype],
        holds_batch: bool,
    ) -> None:
        """For the loader, once the layers and constants are in their places."""
        self._graph, self._on_host, self._buffer_names = graph, {**on_host}, {**buffer_names}
        self._holds_batch = holds_batch
        for dtype in floats:
            self._witnesses[dtype] = name = f"_as_{str(dtype).removeprefix('torch.')}"
            witness = torch.zeros((), dtype=dtype, device="cpu")
            self.register_buffer(name, witness, persistent=False)

    @property
    def input_dtypes(self) -> tuple[torch.dtype, ...]:
        floats = self._place().floats
        return tuple(floats.get(dtype, dtype) for dtype in self._declared_dtypes)

    def forward(self, *inputs: Tensor, **by_name: Tensor) -> Any:
        place, given = self._place(), self._checked(inputs, by_name)
        buffers = {name: getattr(self.constants, own) for name, own in self._buffer_names.items()}
        run = Run(self._opset, place, self.get_submodule)
        results = run.graph(self._graph, given, self._on_host | buffers)
        # A caller may write to a result, so none is a constant itself.
        results = [
            each.clone() if name in buffers else place.tensor(each)
            for name, each in zip(self._graph.outputs, results, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}, opset={self._opset}"

    def _place(self) -> Place:
        witnesses = {dtype: getattr(self, name) for dtype, name in self._witnesses.items()}
        floats = {dtype: each.dtype for dtype, each in witnesses.items()}
        return Place(next(iter(witnesses.values())).device, floats)

    def _checked(self, inputs: Sequence[Tensor], by_name: Mapping[str, Tensor]) -> list[Tensor]:
        """No size is looked at without need, since a capture then holds for that size only."""
        names = self.input_names
        if len(inputs) > len(names) or by_name.keys() != {*names[len(inputs) :]}:
            named = f" and {[*by_name]} by name" if by_name else ""
            raise TypeError(
                f"the model takes the inputs {[*names]}, but got {len(inputs)} by position{named}"
            )
        given = [*inputs, *(by_name[name] for name in names[len(inputs) :])]
        for name, x, shape, dtype in zip(
            names, given, self.input_shapes, self.input_dtypes, strict=True
        ):
            if not isinstance(x, Tensor):
                kind = type(x).__name__
                raise TypeError(
                    f'input "{name}" is a {kind}, but must be a tensor{advice_for(kind)}'
                )
            if shape is not None and x.ndim != len(shape):
                raise ValueError(
                    f'input "{name}" has the shape {tuple(x.shape)}, but must have '
                    f"{len(shape)} axes, as in {shape}"
                )
            if self._holds_batch and shape and shape[0] and x.shape[0] != shape[0]:
                raise ValueError(
                    f'input "{name}" has the shape {tuple(x.shape)}, but the file\'s graph is '
                    f"written for a first axis of {shape[0]}: export it with a dynamic one"
                )
            if x.dtype != dtype and not (dtype.is_floating_point and _is_autocast(x)):
                raise TypeError(f'input "{name}" has the dtype {x.dtype}, but must have {dtype}')
        return given


def _is_autocast(x: Tensor) -> bool:
    kind = x.device.type
    is_enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_enabled and x.dtype == torch.get_autocast_dtype(kind)
