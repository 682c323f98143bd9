"""PyTorch's layers with a weight that is kept as integers. Pickles name these classes."""

from typing import Any

from torch import Tensor, nn

from skimconv.ops.quantization import QuantizedWeight, dequantize


class _Quantized(nn.Module):
    weight_integers: Tensor
    weight_scale: Tensor
    weight_zero: Tensor
    weight_axis: int

    @property
    def weight(self) -> Tensor:
        """Fresh floats, so that a capture sees what they are made of. Edits to them are lost."""
        steps = self.weight_scale, self.weight_zero, self.weight_axis
        return dequantize(self.weight_integers, *steps)


class QuantizedConv1d(_Quantized, nn.Conv1d):  # type: ignore[override]
    pass


class QuantizedConv2d(_Quantized, nn.Conv2d):  # type: ignore[override]
    pass


class QuantizedConv3d(_Quantized, nn.Conv3d):  # type: ignore[override]
    pass


class QuantizedConvTranspose1d(_Quantized, nn.ConvTranspose1d):  # type: ignore[override]
    pass


class QuantizedConvTranspose2d(_Quantized, nn.ConvTranspose2d):  # type: ignore[override]
    pass


class QuantizedConvTranspose3d(_Quantized, nn.ConvTranspose3d):  # type: ignore[override]
    pass


class QuantizedLinear(_Quantized, nn.Linear):  # type: ignore[override]
    pass


_OURS = {kind.__bases__[1]: kind for kind in _Quantized.__subclasses__()}


def set_quantized(layer: Any, weight: QuantizedWeight) -> None:
    """Makes one of PyTorch's layers such a layer."""
    del layer.weight
    layer.__class__, layer.weight_axis = _OURS[type(layer)], weight.axis
    for name in "integers", "scale", "zero":
        layer.register_buffer(f"weight_{name}", getattr(weight, name))
