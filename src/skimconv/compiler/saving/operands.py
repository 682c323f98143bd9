"""What PyTorch leaves unchecked in a call, or would take otherwise than our kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.operators import by_name, name_of, tensors_in, written_by
from skimconv.compiler.saving.operators import CONVOLUTIONS, NORMS, RECURRENT

MOST_TAPS = 1 << 22  # of a window, which costs time and tables even where it lies in the padding
_DIVISIONS = {"div", "divide", "floor_divide", "remainder", "fmod"}


def check_operands(
    target: Any, positional: Sequence[Any], named: dict[str, Any], varies: Callable[[Tensor], bool]
) -> None:
    name, given = name_of(target), by_name(target, positional, named)
    x, *others = tensors_in(positional, named) or [torch.empty(0)]
    if written_by(target, positional, named):
        raise ValueError(f"{name} would change its statistics")
    if name in CONVOLUTIONS or name in RECURRENT or name == "max_pool1d":
        is_alike = all((y.dtype, y.device) == (x.dtype, x.device) for y in others)
        if not (is_alike and x.is_floating_point()):
            raise ValueError(
                f"{name} is given {x.dtype} on {x.device}, but needs floats, all alike"
            )
    if math.prod(_window(name, given)) > MOST_TAPS:
        raise ValueError(f"the window of {name} has over {MOST_TAPS:,} elements")
    if name in _DIVISIONS and (name not in ("div", "divide") or given.get("rounding_mode")):
        _check_divisor(given["self"], given["other"], varies)
    if not _fits(name, given, x, others):
        shapes = ", ".join(str([*each.shape]) for each in (x, *others[:8]))
        raise ValueError(f"saved models have no {name} with these settings and operands, {shapes}")


def _window(name: str, given: dict[str, Any]) -> Sequence[int]:
    if "conv" in name:
        return tuple(given["shape"] if name == "pruned_conv" else given["weight"].shape)[2:]
    sizes: list[int] = given.get("kernel_size", [])
    return sizes * (3 if "3d" in name else 2 if "2d" in name else 1) if len(sizes) == 1 else sizes


def _check_divisor(x: Any, divisor: Any, varies: Callable[[Tensor], bool]) -> None:
    """The least integer divided by -1 ends the process."""
    if (dtype := torch.result_type(x, divisor)) in (torch.int32, torch.int64):
        is_known = not (isinstance(divisor, Tensor) and varies(divisor))
        if not is_known or (torch.as_tensor(divisor).to(dtype) == -1).any():
            raise ValueError("it divides integers by what may be -1")


def _fits(name: str, given: dict[str, Any], x: Tensor, others: list[Tensor]) -> bool:
    if name in NORMS:
        is_fit = x.ndim > 1 and all(each.shape == x.shape[1:2] for each in others)
        is_fit &= any(all(y.dtype == each for y in others) for each in (x.dtype, torch.float32))
        return is_fit and given.get("num_groups", 1) > 0
    if name in CONVOLUTIONS:  # an empty batch gets past these checks of PyTorch's
        stride, dilation, extra = (
            given.get(each, [default]) * x.ndim
            for each, default in (("stride", 1), ("dilation", 1), ("output_padding", 0))
        )
        is_fit = all(n < max(a, b) for n, a, b in zip(extra, stride, dilation, strict=False))
        is_fit &= name != "convolution" or x.ndim == others[0].ndim
        return is_fit and min(*dilation, *x.shape[1:], *others[0].shape) > 0
    if name == "scaled_dot_product_attention":
        key, value = given["key"], given["value"]
        is_fit = key.shape[:-1] == value.shape[:-1] and 0 <= given.get("dropout_p", 0) <= 1
        return is_fit and all(y.numel() for y in (x, key, value))
    if name == "linear" and len(others) > 1:  # other biases are taken in some layouts only
        return others[1].shape in ((), (1,), others[0].shape[:-1]) and others[1].dtype == x.dtype
    if name == "pruned_conv":
        return bool(given["positions"].dtype == torch.int64)
    if name == "grid_sampler":
        return {given["interpolation_mode"], given["padding_mode"]} <= {0, 1, 2}
    if "upsample" in name:
        return _fits_resizing(name, given, x.shape[2:])
    return name not in RECURRENT or _fits_recurrence(RECURRENT[name], given, x)


def _fits_resizing(name: str, given: dict[str, Any], sizes: Sequence[int]) -> bool:
    scales = given.get("scale_factors") or [given[key] for key in given if "scales" in key]
    pairs = zip(scales, sizes, strict=False)
    scaled = [None if scale is None else math.floor(scale * size) for scale, size in pairs]
    wanted = given["output_size"] or scaled
    if name.endswith("_aa") and wanted[-1:] == [1]:  # for which PyTorch's result is wrong
        return False
    return all(each in (None, size) for each, size in zip(scaled, wanted, strict=False))


def _fits_recurrence(gates: int, given: dict[str, Any], x: Tensor) -> bool:
    states, weights, ways = tensors_in(given["hx"]), given["params"], 1 + given["bidirectional"]
    count, width = ways * given["num_layers"], states[0].shape[-1]
    if x.ndim != 3 or given["train"] or not (0 < count <= len(weights) and x.numel() and width):
        return False
    rows, shapes = gates * width, list[tuple[int, ...]]()
    for number in range(count):
        shapes += [(rows, x.shape[2] if number < ways else ways * width), (rows, width)]
        shapes += [(rows,)] * 2 * given["has_biases"]
    shapes += [(count, x.shape[not given["batch_first"]], width)] * len(states)
    return shapes == [each.shape for each in (*weights, *states)]
