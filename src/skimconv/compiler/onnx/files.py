"""Reads a file, and takes the weights out so that the rest is small enough to pass around."""

import errno
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from torch import Tensor

from skimconv.compiler.onnx.values import DTYPES

_MOST_KEPT = 256  # elements of a tensor that shape inference may want to read
_TAKEN = "skimconv.taken"  # the key of a tensor's external data that gives its number


class Weights:
    def __init__(self, model: Path) -> None:
        self._folder, self._real_folder = model.absolute().parent, model.resolve().parent
        self._taken: list[Tensor] = []

    def take(self, proto: TensorProto) -> None:
        if proto.data_type not in DTYPES:  # which is reported with all else that is unsupported
            return
        if uses_external_data(proto):
            self._read_external(proto)
        proto.ClearField("external_data")
        if math.prod(proto.dims) > _MOST_KEPT:
            self._taken.append(_tensor(proto))
            for field in "raw_data", "float_data", "double_data", "int32_data", "int64_data":
                proto.ClearField(field)
            proto.data_location = TensorProto.EXTERNAL
            proto.external_data.add(key=_TAKEN, value=str(len(self._taken) - 1))

    def tensor(self, proto: TensorProto | SparseTensorProto) -> Tensor:
        if isinstance(proto, SparseTensorProto):
            return _dense(proto, self.tensor(proto.values), self.tensor(proto.indices))
        if proto.data_type not in DTYPES:
            raise ValueError(f'the tensor "{proto.name}" has an unsupported type')
        if proto.external_data:
            return self._taken[int(proto.external_data[0].value)]
        return _tensor(proto)

    def _read_external(self, proto: TensorProto) -> None:
        entry = next((each for each in proto.external_data if each.key == "location"), None)
        location, folder = "" if entry is None else entry.value, self._folder
        where = f'the weight "{proto.name}" lies in the external file "{location}"'
        if not os.path.lexists(self._folder / location):
            raise ValueError(f"{where}, which is not in {self._folder}")
        # In a model hub's cache, both files are links into one other folder.
        if (
            entry is not None
            and (real := (folder / location).resolve()).parent == self._real_folder
        ):
            entry.value, folder = real.name, real.parent
        try:
            load_external_data_for_tensor(proto, str(folder))
        except (onnx.checker.ValidationError, OSError, ValueError, TypeError) as error:
            raise ValueError(f"{where}, which cannot be read: {error}") from error
        proto.data_location = TensorProto.DEFAULT


def read(path: str) -> tuple[ModelProto, Weights]:
    if not Path(path).exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if Path(path).is_dir():
        raise ValueError("it is a folder")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"it is not an ONNX file, or is cut short{_hint(path)}") from error
    if not proto.graph.output:
        raise ValueError("it is not an ONNX file, or is cut short: it has no graph with outputs")
    weights = Weights(Path(path))
    for tensor in tensors_of(proto):
        weights.take(tensor)
    return proto, weights


def _hint(path: str) -> str:
    with Path(path).open("rb") as file:
        is_pointer = file.read(64).startswith(b"version https://git-lfs")
    return ": it is only a pointer of Git LFS" if is_pointer else ""


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def graphs_of(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs_of(node):
            yield from graphs_of(inner)


def tensors_of(proto: ModelProto) -> Iterator[TensorProto]:
    nodes = [node for function in proto.functions for node in function.node]
    roots = [proto.graph, *(graph for node in nodes for graph in subgraphs_of(node))]
    graphs = [graph for root in roots for graph in graphs_of(root)]
    nodes += [node for graph in graphs for node in graph.node]
    attributes = [each for node in nodes for each in node.attribute]
    attributes += [each for function in proto.functions for each in function.attribute_proto]
    sparse = [each for graph in graphs for each in graph.sparse_initializer]
    sparse += [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
    yield from (each for graph in graphs for each in graph.initializer)
    yield from (each.t for each in attributes if each.HasField("t"))
    yield from (part for each in sparse for part in (each.values, each.indices))


def _tensor(proto: TensorProto) -> Tensor:
    try:
        if min(proto.dims, default=0) < 0:
            raise ValueError(f"its shape is {proto.dims}")
        array = onnx.numpy_helper.to_array(proto)
    except (ValueError, TypeError) as error:
        raise ValueError(f'the tensor "{proto.name}" is damaged: {error}') from error
    if proto.data_type == TensorProto.BFLOAT16 and array.itemsize == 2:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy()).to(DTYPES[proto.data_type])


def _dense(proto: SparseTensorProto, values: Tensor, indices: Tensor) -> Tensor:
    try:
        dense = values.new_zeros([*proto.dims])
        if indices.ndim == 1:
            dense.view(-1)[indices] = values
        else:
            dense[indices.unbind(1)] = values
    except (RuntimeError, IndexError) as error:
        raise ValueError(f'the sparse tensor "{proto.values.name}" is damaged: {error}') from error
    return dense
