"""What an operator writes to, and whether its result tells Python anything about the data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture import ReadsDataError
from skimconv.compiler.capture.aliasing import has_plain_memory, leaves, mapped
from skimconv.core import private

# These return numbers that follow from shapes and dtypes.
_ABOUT_TYPES = {"result_type", "is_same_size", "is_floating_point", "is_complex", "is_signed"}
_ABOUT_TYPES |= {"size", "stride", "sym_size", "sym_stride", "sym_numel", "sym_storage_offset"}
_ABOUT_TYPES |= {"_has_compatible_shallow_copy_type", "_fused_sdp_choice", "cudnn_is_acceptable"}
_ABOUT_TYPES |= {"_batch_norm_impl_index"}
# The shapes of their results follow from the values of their later operands, and no tag says so.
_SIZED_BY_OPERANDS = {"tensor_split", "_reshape_from_tensor", "masked_select"}
_SIZED_BY_OPERANDS |= {"_pack_padded_sequence", "_pad_packed_sequence"}
_OURS_OF_FIXED_SIZE = {"conv", "pruned_conv", "max_pool", "avg_pool", "quantize", "dequantize"}


def name_of(target: Any) -> str:
    return str(target.overloadpacket.__name__)


def by_name(target: Any, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given."""
    names = (each.name for each in private.schema_of(target).arguments)
    return dict(zip(names, positional, strict=False)) | named


def tensors_in(*nested: Any) -> list[Tensor]:
    return [each for each in leaves(*nested) if isinstance(each, Tensor)]


@functools.cache
def _written_names(target: Any) -> list[str]:
    arguments = private.schema_of(target).arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def written_by(target: Any, positional: Sequence[Any], named: dict[str, Any]) -> list[Tensor]:
    names, is_norm = _written_names(target), "_norm" in name_of(target)
    if not (names or is_norm):
        return []
    given = by_name(target, positional, named)
    if is_norm and (given.get("training") or given.get("use_input_stats")):
        names = [*names, "running_mean", "running_var"]  # which the schemas do not admit
    return tensors_in(*map(given.get, names))


@functools.cache
def pure_form(target: Any) -> Any:
    """The operator that returns what `target` writes, or None."""

    def signature(overload: Any) -> list[str]:
        return [str(each.type) for each in private.schema_of(overload).arguments if not each.is_out]

    name = name_of(target)
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for each in stem, f"{stem}_functional":
        packet = getattr(getattr(torch.ops, target.namespace), each, None)
        for overload in [getattr(packet, n) for n in packet.overloads()] if packet else ():
            if not _written_names(overload) and signature(overload) == signature(target):
                return overload
    return None


def is_composite(target: Any) -> bool:
    is_written_in_others = private.has_kernel(target, "CompositeImplicitAutograd")
    return is_written_in_others and not private.has_kernel(target, "CPU")


def is_cast_by_autocast(target: Any, device: torch.device) -> bool:
    return private.has_kernel(target, f"Autocast{device.type.upper()}")


class Inspector(private.DispatchMode):
    """Runs an operator, and raises if more than the values of its results depend on the data."""

    def __init__(self, varying: Sequence[Tensor]) -> None:
        super().__init__()
        self._varying = {x.untyped_storage() for x in varying if has_plain_memory(x)}
        self.reached: set[Any] = set()  # the operator, and those that it is made of

    def __torch_dispatch__(
        self, target: Any, types: Any, positional: Sequence[Any] = (), named: Any = None
    ) -> Any:
        return self.run(target, positional, named or {})

    def run(self, target: Any, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        self.reached.add(target)
        name, is_varying = name_of(target), any(map(self._varies, tensors_in(positional, named)))
        if is_varying and _is_sized_by_data(target, positional, named, self._varies):
            raise ReadsDataError(f"a size depends on the data, at {name}")
        if is_composite(target) and name != "one_hot":  # which reads its indices to check them
            with self:
                result = private.decomposed(target, *positional, **named)
        else:
            result = target(*positional, **named)
        if is_varying:
            results = [each for each in leaves(result) if each is not None]
            if name not in _ABOUT_TYPES and not all(isinstance(x, Tensor) for x in results):
                raise ReadsDataError("a branch or a number depends on the data")
            plain = filter(has_plain_memory, tensors_in(results))
            self._varying.update(x.untyped_storage() for x in plain)
        return result

    def _varies(self, x: Tensor) -> bool:
        return has_plain_memory(x) and x.untyped_storage() in self._varying


def _is_sized_by_data(
    target: Any, positional: Sequence[Any], named: dict[str, Any], varies: Callable[[Tensor], bool]
) -> bool:
    name = name_of(target)
    if target.namespace != "aten":
        is_known = target.namespace == "skimconv" and name in _OURS_OF_FIXED_SIZE
        return not (is_known or is_composite(target) or _runs_on_meta(target, positional, named))
    if name == "index":
        masks = [x for x in tensors_in(positional[1]) if x.dtype in (torch.bool, torch.uint8)]
        return any(map(varies, masks))
    if name in _SIZED_BY_OPERANDS:
        return any(map(varies, tensors_in(positional[1:])))
    if name == "one_hot":
        return bool(by_name(target, positional, named).get("num_classes", -1) < 0)
    is_tagged = torch.Tag.dynamic_output_shape in target.tags or "unique" in name
    return is_tagged and named.get("output_size") is None


def _runs_on_meta(target: Any, positional: Sequence[Any], named: dict[str, Any]) -> bool:
    if not private.has_kernel(target, "Meta"):
        return False
    positional, named = mapped(
        (positional, named), lambda a: a.to("meta") if isinstance(a, Tensor) else a
    )
    try:
        target(*positional, **named)
    except Exception:  # noqa: BLE001  (it is another library's code)
        return False
    return True
