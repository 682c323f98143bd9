"""The operators that a saved model may call, and the types of their arguments."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from skimconv.compiler.capture.operators import name_of
from skimconv.core import private


def _ranks(names: str) -> list[str]:
    return [f"{name}{rank}d" for name in names.split() for rank in (1, 2, 3)]


# Whose operands broadcast, and may be plain numbers.
ELEMENTWISE = {
    *"""abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max
    clamp_min clip copysign cos cosh div divide elu eq erf erfc exp exp2 expm1 floor floor_divide
    fmax fmin fmod frac ge gelu gt hardshrink hardsigmoid hardswish hardtanh hypot isfinite isinf
    isnan isneginf isposinf le leaky_relu lerp log log10 log1p log2 log_sigmoid logaddexp
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mish mul
    multiply nan_to_num ne neg pow reciprocal relu relu6 remainder round rsqrt rsub selu sigmoid
    sign silu sin sinh softplus softshrink sqrt square sub subtract tan tanh threshold true_divide
    trunc where __and__ __or__ __xor__ __lshift__ __rshift__""".split()  # noqa: SIM905
}
CONVOLUTIONS = {*_ranks("conv conv_transpose"), "convolution"}
NORMS = {"batch_norm", "_native_batch_norm_legit_no_training", "group_norm", "instance_norm"}
RECURRENT = {"gru": 3, "lstm": 4}  # with their gates
_OTHERS = {
    *_ranks("max_pool avg_pool adaptive_avg_pool adaptive_max_pool"),
    *_ranks("upsample_nearest _upsample_nearest_exact reflection_pad replication_pad"),
    *"""max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices max_unpool2d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler im2col col2im pad constant_pad_nd
    pixel_shuffle pixel_unshuffle channel_shuffle prelu glu affine_grid_generator
    linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention embedding
    outer tensordot cosine_similarity
    layer_norm native_layer_norm rms_norm softmax _softmax _safe_softmax log_softmax _log_softmax
    sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp norm
    linalg_vector_norm linalg_norm cumsum cumprod aminmax topk sort argsort
    alias clone contiguous copy detach lift_fresh_copy to _to_copy fill zero
    view _unsafe_view reshape flatten unflatten ravel squeeze unsqueeze expand broadcast_to
    broadcast_tensors permute transpose movedim moveaxis swapaxes swapdims t mT numpy_T
    unfold diagonal slice narrow select chunk split split_with_sizes tensor_split unbind
    unsafe_chunk unsafe_split
    cat concat concatenate stack hstack vstack meshgrid repeat tile repeat_interleave
    flip fliplr flipud rot90 roll tril triu
    slice_scatter select_scatter diagonal_scatter index index_select index_put put gather
    index_fill
    take_along_dim scatter scatter_add rand randn rand_like randn_like""".split(),  # noqa: SIM905
}
_OURS = {"conv", "pruned_conv", "max_pool", "avg_pool", "quantize", "dequantize"}
KNOWN = {f"aten.{name}" for name in ELEMENTWISE | CONVOLUTIONS | NORMS | {*RECURRENT} | _OTHERS}
KNOWN |= {f"skimconv.{name}" for name in _OURS}
# The first reinterprets memory, and the others read sizes from a tensor.
_OVERLOADS_LEFT_OUT = {"aten.view.dtype", "aten.narrow.Tensor", "aten.lstm.data", "aten.gru.data"}
_OVERLOADS_LEFT_OUT |= {"aten.repeat_interleave.Tensor", "aten.repeat_interleave.self_Tensor"}
_OVERLOADS_LEFT_OUT |= {"aten.tensor_split.tensor_indices_or_sections"}
_KEYS = ["CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd"]
_KEYS += ["CompositeExplicitAutogradNonFunctional"]

MOST_INTEGER = 2**31 - 1  # since PyTorch's sums and products of sizes overflow unchecked
MOST_ENTRIES = 64  # of a list with one for each axis, since `roll` recurses on each

_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (fx.Node,),
    "int": (int,),
    "SymInt": (int,),
    "float": (float, int),
    "bool": (bool,),
    "number": (bool, int, float),
    "str": (str,),
    "ScalarType": (torch.dtype,),
    "Layout": (torch.layout,),
    "MemoryFormat": (torch.memory_format,),
    "Device": (torch.device,),
}


@functools.lru_cache(maxsize=1024)
def known_operator(name: str) -> Any:
    """By a name such as "aten.add.Tensor"; None unless a saved model may call it."""
    packet, _, overload = name.rpartition(".")
    if packet not in KNOWN or name in _OVERLOADS_LEFT_OUT:
        return None
    found = operator.attrgetter(packet)(torch.ops)
    if overload not in found.overloads():
        return None
    schema = private.schema_of(target := getattr(found, overload))
    # TorchScript has overloads for numbers, lists and strings under the same names.
    is_dispatched = any(private.has_kernel(target, key) for key in _KEYS)
    gives_tensors = schema.returns and all("Tensor" in str(each.type) for each in schema.returns)
    return target if is_dispatched and gives_tensors and not schema.is_mutable else None


def takes_pruned_weight(target: Any) -> bool:
    """As its second argument."""
    return name_of(target) in (*CONVOLUTIONS, "linear")


def check_arguments(target: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
    """Stricter than PyTorch, which would read a size from a tensor, or a dtype from a number."""
    types, required, most = _signature(target)
    given = dict(zip(types, positional, strict=False)) | dict(named)
    # The rules of lowering count on the order, as in a recording.
    if len(positional) > most or named.keys() - {*[*types][most:]} or required - given.keys():
        found = f"{len(positional)} arguments and {[*named][:20]}"
        raise ValueError(f"{target} is given {found}, but takes {[*types]}, {most} without a name")
    takes_numbers = name_of(target) in ELEMENTWISE
    is_slice, is_split = "slice" in name_of(target), "split" in name_of(target)
    for name, argument in given.items():
        if not _is_a(types[name], argument, takes_numbers):
            raise ValueError(f"{name} of {target} is not of the type {types[name]}")
        entries = argument if type(argument) is list else [argument]
        if len(entries) > MOST_ENTRIES and "Tensor" not in types[name] and not is_split:
            raise ValueError(f"{name} of {target} has over {MOST_ENTRIES:,} entries")
        is_bounded = "int" in types[name].lower() and not (is_slice and name in ("start", "end"))
        if is_bounded and any(abs(each or 0) > MOST_INTEGER for each in entries):
            raise ValueError(f"{name} of {target} is further than {MOST_INTEGER:,} from zero")


@functools.cache
def _signature(target: Any) -> tuple[dict[str, str], set[str], int]:
    """The type of each argument, those without a default, and how many need no name."""
    arguments = private.schema_of(target).arguments
    types = {each.name: str(each.real_type) for each in arguments}
    required = {each.name for each in arguments if not each.has_default_value()}
    return types, required, sum(not each.kwarg_only for each in arguments)


def _is_a(kind: str, argument: Any, takes_numbers: bool) -> bool:
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return argument is None or _is_a(inner, argument, takes_numbers)
    if outer == "List":
        return type(argument) is list and all(_is_a(inner, each, False) for each in argument)
    is_number = kind == "Tensor" and takes_numbers and type(argument) in _TYPES["number"]
    return is_number or type(argument) in _TYPES.get(kind, ())
