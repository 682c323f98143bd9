"""What the loader knows about a model's values while it rewrites the graph."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from skimconv.compiler.onnx.graph import Graph
from skimconv.ops.quantization import QuantizedWeight


@dataclass
class Draft:
    opset: int
    input_dtypes: list[torch.dtype] = field(default_factory=list)
    constants: dict[str, Tensor] = field(default_factory=dict)
    # What some of those have been dequantized from, with the weight's name in the file.
    quantized: dict[str, tuple[str, QuantizedWeight]] = field(default_factory=dict)
    # Only what holds for inputs of all sizes. None is a size that follows theirs.
    shapes: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)

    def new_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self.names:
            name, count = f"{wanted}_{count}", count + 1
        self.names.add(name)
        return name

    def new_constant(self, wanted: str, x: Tensor) -> str:
        self.constants[name := self.new_name(wanted)] = x
        return name

    def dtype(self, name: str) -> torch.dtype | None:
        return self.constants[name].dtype if name in self.constants else self.dtypes.get(name)

    def rank(self, name: str) -> int | None:
        return len(self.shapes[name]) if name in self.shapes else None


def inside_out(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Rewrites each subgraph, and then the graph."""
    nodes = []
    for node in graph.nodes:
        inner = {name: inside_out(each, rewrite) for name, each in node.subgraphs().items()}
        nodes.append(node._replace(attributes=node.attributes | inner) if inner else node)
    return rewrite(graph._replace(nodes=nodes))
