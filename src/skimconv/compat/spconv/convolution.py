"""What every convolution class computes, with spconv's `[Cout, *kernel, Cin]` weights."""

# ruff: noqa: A002 - `input` is the name that callers know from spconv

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from skimconv.compat.spconv import constants
from skimconv.compat.spconv.core import (
    ConvAlgo,
    IndiceData,
    SparseConvTensor,
    known_sites,
    moved,
    native,
)
from skimconv.compat.spconv.submanifold import conv_with_repeats
from skimconv.compat.spconv.window import Sizes, WindowLayer
from skimconv.core import copies
from skimconv.core.checks import check_alike
from skimconv.core.precision import tf32_by
from skimconv.core.private import eager
from skimconv.ops.arguments import integer
from skimconv.ops.conv import conv, conv_transpose


class SparseConvolution(WindowLayer):
    """The base of all four kinds: regular, submanifold, transposed and inverse."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        counts = record_voxel_count and not (subm or inverse)
        geometry = kernel_size, stride, padding, dilation
        super().__init__(ndim, *geometry, indice_key, algo, counts, name)
        self.in_channels = integer("in_channels", in_channels, 1)
        self.out_channels = integer("out_channels", out_channels, 1)
        self.groups = integer("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups is {groups}, but must divide in_channels, {in_channels}, and "
                f"out_channels, {out_channels}"
            )
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.output_padding = self._per_axis("output_padding", output_padding, 0)
        self.fp32_accum, self.large_kernel_fast_algo = fp32_accum, large_kernel_fast_algo
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"padding is {padding!r}, but must be 0 at kernel size and stride 1")
        shape = (out_channels, *self.kernel_size, in_channels // groups)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(self.weight.new_empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        self._check_input(input)
        if input.features.shape[1:] != (self.in_channels,):
            raise ValueError(
                f"input has features {list(input.features.shape)}, but this layer takes "
                f"[n, {self.in_channels}]"
            )
        if self.conv1x1:
            return input.replace_feature(self._pointwise(input.features))
        y = self._over_windows(input)
        return y if add_input is None else y + add_input

    @eager
    def _over_windows(self, x: SparseConvTensor) -> SparseConvTensor:
        with tf32_by(lambda: bool(constants.SPCONV_ALLOW_TF32)):
            if self.subm:
                return self._submanifold(x)
            return self._inverse(x) if self.inverse else self._changing_sites(x)

    def _pointwise(self, features: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(features.device.type):
            check_alike(features, weight=self.weight, bias=self.bias)
        if self.groups > 1:  # spconv has no groups, so no checkpoint depends on another reading
            return F.linear(features, torch.block_diag(*self._by_group().flatten(2)), self.bias)
        # spconv reads this weight's memory as [Cin, Cout], whatever its shape says.
        return F.linear(features, self.weight.reshape(self.in_channels, -1).T, self.bias)

    def _submanifold(self, x: SparseConvTensor) -> SparseConvTensor:
        self._check_kernel_is_odd()
        if entry := x.find_indice_pair(self.indice_key):
            self._check_entry(entry, x)
        known, parameters = known_sites(x), (self._weight(), self.bias)
        options = self.dilation, self.groups
        if known.repeats:
            y = conv_with_repeats(x.features, known.repeats, *parameters, *options)
        else:
            rows = known.sites.with_features(x.features)
            y = conv(rows, *parameters, 1, "same", *options, sites=rows).features
        result = x.replace_feature(y)
        if copies.hides_edits(x.indices):  # so that only this layer has to compare them
            result.indices = copies.noted_copy(known.indices)
        return self._recorded(result, known, known)

    def _changing_sites(self, x: SparseConvTensor) -> SparseConvTensor:
        self._check_key_is_free(x)
        if self.transposed:
            ends = _shortened(self.padding, self.kernel_size, self.dilation)
            options = self.stride, ends, self.output_padding, self.groups, self.dilation
            y = conv_transpose(native(x), self._transposed_weight(), self.bias, *options)
        else:
            geometry = self.stride, self.padding, self.dilation
            y = conv(native(x), self._weight(), self.bias, *geometry, self.groups)
        return self._at_new_sites(x, y)

    def _inverse(self, x: SparseConvTensor) -> SparseConvTensor:
        entry = x.find_indice_pair(self.indice_key)
        if entry is None:
            raise ValueError(
                f"indice_key is {self.indice_key!r}, but must be that of an earlier layer: one of "
                f"{list(x.indice_dict)}"
            )
        self._check_entry(entry, x)
        if entry.is_transposed:
            operation, weight = conv, self._weight()
            padding = _shortened(entry.padding, entry.ksize, entry.dilation)
        else:
            operation, weight = conv_transpose, self._transposed_weight()  # type: ignore[assignment]
            padding = [(each, each) for each in entry.padding]
        y = operation(
            native(x),
            weight,
            self.bias,
            entry.stride,
            padding,
            dilation=entry.dilation,
            groups=self.groups,
            sites=entry.source.sites,
        )
        return moved(x, y.features, entry.source)

    def _check_entry(self, entry: IndiceData, x: SparseConvTensor) -> None:
        """Submanifold and inverse layers both take the output of the layer that made their key."""
        kinds = "not submanifold", "submanifold"
        facts: dict[str, tuple[object, object]] = {
            "kind": (kinds[entry.is_subm], kinds[self.subm]),
            "kernel_size": (entry.ksize, self.kernel_size),
            "dilation": (entry.dilation, self.dilation if self.subm else entry.dilation),
            "spatial_shape": (entry.out_spatial_shape, list(x.spatial_shape)),
            "row count": (len(entry.target.indices), len(x.indices)),
        }
        for what, (stored, needed) in facts.items():
            if stored != needed:
                raise ValueError(
                    f"indice_key is {self.indice_key!r}, whose {what} is {stored}, but here it "
                    f"must be {needed}"
                )

    def _by_group(self) -> Tensor:
        return self.weight.reshape(self.groups, -1, *self.weight.shape[1:])

    def _weight(self) -> Tensor:
        return self.weight.movedim(-1, 1)

    def _transposed_weight(self) -> Tensor:
        return self._by_group().movedim(-1, 1).flatten(0, 1)


def _shortened(padding: list[int], kernel: list[int], dilation: list[int]) -> list[tuple[int, int]]:
    """spconv's transposed output length leaves out the dilation, which cuts off the far end."""
    axes = zip(padding, kernel, dilation, strict=True)
    return [(pad, pad + (size - 1) * (gap - 1)) for pad, size, gap in axes]
