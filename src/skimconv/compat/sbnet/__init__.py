"""The interface of SBNet (Ren et al., 2018), for PyTorch tensors.

Maps are `[N, H, W, C]` and weights `[kh, kw, Cin, Cout]`, as in TensorFlow.
"""

from skimconv.compat.sbnet.convolution import (
    mask_conv2d,
    sparse_conv2d,
    sparse_conv2d_custom,
    sparse_conv2d_matmul,
)
from skimconv.compat.sbnet.copies import sparse_gather, sparse_scatter, sparse_scatter_var
from skimconv.compat.sbnet.masks import (
    ReduceMask,
    convert_mask_to_block_indices,
    convert_mask_to_indices,
    convert_mask_to_indices_custom,
    reduce_mask,
    upsample_indices,
)
from skimconv.compat.sbnet.residual import ResBlockBottleneck, SparseResBlockBottleneck
from skimconv.compat.sbnet.sizes import (
    BlockParams,
    calc_block_params,
    calc_block_params_res_block,
    calc_out_size_1d,
    calc_out_size_4d,
    calc_padding_1d,
    calc_padding_4d,
)

calc_out_size_1d_np = calc_out_size_1d
calc_out_size_4d_np = calc_out_size_4d
res_block_bottleneck = ResBlockBottleneck
sparse_res_block_bottleneck = SparseResBlockBottleneck

__all__ = [
    "BlockParams",
    "ReduceMask",
    "ResBlockBottleneck",
    "SparseResBlockBottleneck",
    "calc_block_params",
    "calc_block_params_res_block",
    "calc_out_size_1d",
    "calc_out_size_1d_np",
    "calc_out_size_4d",
    "calc_out_size_4d_np",
    "calc_padding_1d",
    "calc_padding_4d",
    "convert_mask_to_block_indices",
    "convert_mask_to_indices",
    "convert_mask_to_indices_custom",
    "mask_conv2d",
    "reduce_mask",
    "res_block_bottleneck",
    "sparse_conv2d",
    "sparse_conv2d_custom",
    "sparse_conv2d_matmul",
    "sparse_gather",
    "sparse_res_block_bottleneck",
    "sparse_scatter",
    "sparse_scatter_var",
    "upsample_indices",
]
