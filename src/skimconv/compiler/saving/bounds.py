"""How much an operator would make, before it runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.compiler.capture.operators import name_of, tensors_in
from skimconv.compiler.saving.operators import ELEMENTWISE, RECURRENT

MOST_AXES = 20


def elements_of(shape: Sequence[int]) -> int:
    """An empty axis counts as one element, which a sum along it would give."""
    if len(shape) > MOST_AXES:
        raise ValueError(f"a tensor has {len(shape):,} axes, but the limit is {MOST_AXES}")
    return math.prod(max(size, 1) for size in shape)


def most_parts(target: Any, given: dict[str, Any]) -> int:
    """Of the results, where they may outnumber the arguments."""
    if name_of(target) not in ("split", "unsafe_split", "unbind"):
        return int(given.get("chunks", given.get("sections", 1)))
    shape, size = given["self"].shape, given.get("split_size", 1)
    is_even = shape and isinstance(size, int)
    return int(shape[given.get("dim", 0)] // max(size, 1)) if is_even else 1


def most_elements(target: Any, given: dict[str, Any]) -> int:
    """Of a result or a temporary that may be larger than all the operands together."""
    name, tensors = name_of(target), tensors_in(given)
    shape, sizes = [*tensors[0].shape] if tensors else [], given.get("output_size")
    if name in ELEMENTWISE or torch.Tag.pointwise in target.tags:
        shape = _broadcast(tensors)
    elif name in ("mm", "bmm", "addmm", "baddbmm"):
        shape = [*tensors[-2].shape[:-1], *tensors[-1].shape[-1:]]
    elif name in ("index", "index_put"):
        indices = [each for index in given["indices"] for each in _per_axis(index)]
        pairs = zip(shape, [*indices, *[None] * len(shape)], strict=False)
        shape = [size for size, index in pairs if index is None] + _broadcast(tensors_in(indices))
    elif name in ("index_select", "embedding"):
        along = shape[given.get("dim", 0)] if shape else 1
        shape = [elements_of(shape) // max(along, 1), elements_of(tensors[1].shape)]
    elif name.startswith("grid_sampler"):
        shape = [*shape[1:2], *tensors[1].shape[:-1]]
    elif name in RECURRENT:
        shape = [*shape[:2], len(given["params"][0])]
    elif name == "im2col":
        axes = zip(shape[-2:], given["padding"], given["stride"], strict=True)
        places = [(size + 2 * padding) // max(stride, 1) + 1 for size, padding, stride in axes]
        shape = [*shape[:-2], *given["kernel_size"], *places]
    elif "pad" in name:
        amounts = given.get("pad", given.get("padding", []))
        added = [*map(sum, zip(amounts[::2], amounts[1::2], strict=False)), *[0] * len(shape)]
        shape = [size + more for size, more in zip(shape[::-1], added, strict=False)]
    elif name == "col2im":
        shape = [*shape[:-1], *given["output_size"]]
    elif isinstance(sizes, list) and sizes:  # it may resize one axis after another
        shape[-len(sizes) :] = map(max, shape[-len(sizes) :], sizes)
    elif name == "repeat":
        shape = [elements_of(shape), *given["repeats"]]
    elif name in ("cat", "stack"):
        shape = [sum(x.numel() for x in tensors)]
    elif isinstance(given.get("size"), list):
        shape = given["size"]
    return math.prod(max(size, 1) for size in shape)


def _broadcast(tensors: Sequence[Tensor]) -> list[int]:
    return [*np.broadcast_shapes(*(x.shape for x in tensors))]


def _per_axis(index: Tensor | None) -> Sequence[Tensor | None]:
    is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
    return index.nonzero().unbind(1) if index is not None and is_mask else [index]
