"""Writes one node on integers as nodes on floats, between `DequantizeLinear` and its opposite."""

from typing import Any

import torch

from skimconv.compiler.onnx.draft import Draft
from skimconv.compiler.onnx.graph import Node
from skimconv.compiler.onnx.values import CODES


class Spelling:
    """Positions are those of the node's inputs. A scale's zero point follows it."""

    def __init__(self, node: Node, draft: Draft) -> None:
        self.node, self.given, self.draft = node, node.attributes, draft
        self.nodes: list[Node] = []

    def malformed(self, reason: str) -> ValueError:
        return ValueError(f"{self.node.title} is malformed: {reason}")

    def optional(self, position: int) -> str:
        return self.node.inputs[position] if position < len(self.node.inputs) else ""

    def input(self, position: int) -> str:
        if not (name := self.optional(position)):
            raise self.malformed(f"it lacks its input {position}")
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = self.draft.new_name(self.node.outputs[0])
        self.nodes.append(Node(operator, _listed(inputs), (output,), attributes, self.node.name))
        return output

    def finish(self, operator: str, *inputs: str, **attributes: Any) -> None:
        node = self.node
        self.nodes.append(Node(operator, _listed(inputs), node.outputs, attributes, node.name))

    def dequantized(self, position: int, axis: int = 1) -> str:
        operands = self.input(position), self.input(position + 1), self.optional(position + 2)
        return self.add("DequantizeLinear", *operands, axis=axis)

    def bias(self, position: int, input_scale: str, weight_scale: str) -> str:
        steps = self.add("Cast", self.input(position), to=CODES[torch.float32])
        return self.add("Mul", steps, self.add("Mul", input_scale, weight_scale))

    def finish_quantized(self, y: str, position: int, like: int) -> None:
        """Without a zero point, the result has the dtype of the integers at `like`."""
        draft, zero = self.draft, self.optional(position + 1)
        names = (zero,) if zero else (self.optional(like + 2), self.input(like))
        dtypes = (draft.dtype(name) for name in names)
        if (dtype := next(filter(None, dtypes), None)) is not None:
            draft.dtypes[self.node.outputs[0]] = dtype
        if zero:
            self.finish("QuantizeLinear", y, self.input(position), zero)
        elif dtype is not None:
            self.finish("QuantizeLinear", y, self.input(position), output_dtype=CODES[dtype])
        else:
            raise self.malformed("it has no zero point to tell the type of its result")


def _listed(inputs: tuple[str, ...]) -> tuple[str, ...]:
    return inputs if inputs[-1] else inputs[:-1]
