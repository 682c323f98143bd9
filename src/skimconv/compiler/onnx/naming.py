"""Gives a layer the path that it had before the export, as far as the file remembers."""

import re

from torch import nn

from skimconv.compiler.onnx.graph import Node

_PARAMETER = re.compile(r"(.+?)[._/](weights?|bias|kernel|gamma|[wb]_\d+|[wbs])(:0)?")


def attach(model: nn.Module, layer: nn.Module, node: Node) -> str:
    """Makes `layer` a submodule, and returns its path."""
    *folders, name = _path(node)
    parent, path = model, []
    for folder in folders:
        path.append(_free(parent, folder, may_be_folder=True))
        if not hasattr(parent, path[-1]):
            parent.add_module(path[-1], nn.Module())
        parent = getattr(parent, path[-1])
    path.append(_free(parent, name, may_be_folder=False))
    parent.add_module(path[-1], layer)
    return ".".join(path)


def _free(parent: nn.Module, wanted: str, may_be_folder: bool) -> str:
    name, count = wanted, 1
    while hasattr(parent, name):
        if may_be_folder and type(getattr(parent, name)) is nn.Module and name != "constants":
            break
        name, count = f"{wanted}_{count}", count + 1
    return name


def _path(node: Node) -> list[str]:
    # The weight comes first, since exporters merge equal biases.
    weight, *others = node.inputs[1:]
    if weight.endswith(".weight"):
        return _parts(weight.removesuffix(".weight"), node)
    if node.name.startswith("/") and (scopes := node.name.split("/")[1:-1]):
        # PyTorch's first exporter writes "/layer1/layer1.0/conv1/Conv".
        later = [*scopes[1:], ""]
        kept = (a for a, b in zip(scopes, later, strict=True) if not b.startswith(f"{a}."))
        return _parts(".".join(kept), node)
    for name in weight, *others:
        if found := _PARAMETER.fullmatch(name):
            return _parts(found[1], node)
    return _parts(node.name or f"{node.operator}_{node.outputs[0]}".replace("/", "_"), node)


def _parts(name: str, node: Node) -> list[str]:
    parts = (re.sub(r"\W+", "_", part).strip("_") for part in re.split(r"[./]", name))
    return [*filter(None, parts)][-16:] or [node.operator]
