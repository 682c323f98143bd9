"""Saved models as plain data, to be forged: whatever is written has the right checksum."""

import dataclasses
import json

import safetensors.torch
import torch

from skimconv.compiler.saving import container
from skimconv.compiler.saving.literals import encoded


@dataclasses.dataclass
class File:
    description: object
    tensors: dict

    @classmethod
    def read(cls, path):
        with safetensors.safe_open(path, "pt") as file:
            description, names = json.loads(file.metadata()["description"]), file.keys()
            return cls(description, {name: file.get_tensor(name).clone() for name in names})

    @classmethod
    def calling(cls, inputs, *calls, wrapper="optimize", results=None):
        """A call is an operator's name, a list and perhaps a dict. By default it gives the last."""
        tensors = {}

        def numbered(each):
            if isinstance(each, list):
                return [*map(numbered, each)]
            return reference(each)["tensor"] if isinstance(each, torch.Tensor) else each

        def reference(each):
            if isinstance(each, Value):
                return dataclasses.asdict(each)
            if isinstance(each, Pruned):
                return {"pruned": numbered([each.values, each.positions, each.shape])}
            if isinstance(each, Quantized):
                return {"quantized": numbered([each.integers, each.scale, each.zero, each.axis])}
            if isinstance(each, torch.Tensor):
                tensors[str(len(tensors))] = each.clone(memory_format=torch.contiguous_format)
                return {"tensor": len(tensors) - 1}
            return {"device": None} if isinstance(each, torch.device) else None

        def node(name, positional, named=()):
            named = {key: encoded(each, reference) for key, each in dict(named).items()}
            positional = encoded(positional, reference)
            return {"operator": name, "layer": "", "positional": positional, "named": named}

        call = {
            "arguments": [[{"input": None}] * len(inputs), {"dict": []}],
            "precision": "float32",
            "inputs": [{"dtype": str(x.dtype)[6:], "shape": [*x.shape]} for x in inputs],
            "any_size": True,
        }
        results = Value(len(inputs) + len(calls) - 1) if results is None else results
        graph = {"call": call, "nodes": [node(*each) for each in calls]}
        graph["results"] = encoded(results, reference)
        return cls({"wrapper": wrapper, "settings": {}, "graphs": [graph]}, tensors)

    @property
    def graph(self):
        return self.description["graphs"][0]

    def write(self, path, **metadata):
        text = metadata.get("description") or json.dumps(self.description)
        own = {"format": "skimconv", "version": str(container.VERSION), "description": text}
        own["checksum"] = container.checksum(text, self.tensors)
        path.write_bytes(safetensors.torch.save(self.tensors, own | metadata))
        return path


@dataclasses.dataclass
class Value:
    """An input or a call's result, by number."""

    value: int


@dataclasses.dataclass
class Pruned:
    values: torch.Tensor
    positions: torch.Tensor
    shape: list


@dataclasses.dataclass
class Quantized:
    integers: torch.Tensor | list  # or values, positions and a shape
    scale: torch.Tensor
    zero: torch.Tensor
    axis: int
