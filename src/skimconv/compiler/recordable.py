"""Which nodes a CUDA graph can hold: those known neither to wait for the device nor to draw.

A recording that fails can leave PyTorch's allocator and generator confused, so doubt means no.
"""

import operator

import torch

from skimconv.compiler.graph import Node
from skimconv.core.operations import Operator, Padding

# Beside views and pointwise operators.
_NAMES = """
    linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention embedding
    conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d
    batch_norm layer_norm group_norm instance_norm rms_norm softmax log_softmax normalize
    sum mean amax amin max min argmax argmin var std var_mean norm linalg_vector_norm logsumexp
    any all cumsum topk sort argsort
    max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d grid_sampler pixel_shuffle pixel_unshuffle
    channel_shuffle im2col col2im pad constant_pad_nd
    cat concat stack flip roll repeat tile tril triu gather index_select index
    clone contiguous to _to_copy type_as copy _unsafe_view slice_scatter select_scatter
    zeros_like ones_like full_like new_zeros new_ones new_full
    relu6 gelu silu mish elu leaky_relu prelu hardtanh hardswish hardsigmoid softplus glu where
"""
_KNOWN = {f"aten.{name}" for name in _NAMES.split()}
_KNOWN |= {f"skimconv.{name}" for name in ("quantize", "dequantize", "max_pool", "avg_pool")}
_ARITHMETIC = {"aten.add", "aten.sub", "aten.mul", "aten.div"}  # they take a CPU tensor as a number


def is_recordable(node: Node) -> bool:
    call = node.operation
    name = call.name.rpartition(".")[0] if isinstance(call, Operator) else ""
    on_host = [x for x in node.inputs if x.is_on_cpu and x.device != node.output.device]
    if on_host and not (isinstance(call, Padding) or name in _ARITHMETIC):
        return False
    if not isinstance(call, Operator) or call.name == "getitem":
        return True
    is_by_mask = name == "aten.index" and any(
        x.dtype in (torch.bool, torch.uint8) for x in node.inputs[1:]
    )
    if call.is_random or is_by_mask or call.name == "aten.masked_fill.Tensor":
        return False
    if name in _KNOWN or call.name == "aten.masked_fill.Scalar":
        return True
    target = operator.attrgetter(call.name)(torch.ops)
    return name.startswith("aten.") and (target.is_view or torch.Tag.pointwise in target.tags)
