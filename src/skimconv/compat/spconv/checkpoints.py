"""Checkpoints from before spconv 2.2, whose weights have other layouts."""

import copy
from typing import Any

from torch import Tensor, nn

from skimconv.compat.spconv.convolution import SparseConvolution

# Where each layout has its output and input channels, after the kernel's axes.
_CHANNEL_AXES = {"RSCK": (-1, -2), "RSKC": (-2, -1)}


def convert_checkpoint(
    state_dict: dict[str, Any], model: nn.Module, layout: str = "RSCK"
) -> dict[str, Any]:
    """A copy of `state_dict` that `model.load_state_dict` takes.

    Args:
        state_dict: With the keys of `model`. Entries that are no convolution's weight pass through.
        model: Tells which weights belong to which kind of layer, as their shapes cannot.
        layout: `"RSCK"` for spconv 1.x and MMCV, `[*kernel, Cin, Cout]`, or `"RSKC"` for the
            native layers of 2.0 and 2.1, `[*kernel, Cout, Cin]`.
    """
    if layout not in _CHANNEL_AXES:
        raise ValueError(f'layout is {layout!r}, but must be "RSCK" or "RSKC"')
    converted = copy.copy(state_dict)
    layers = {
        f"{name}.weight".lstrip("."): module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, SparseConvolution)
    }
    if layers and not layers.keys() & state_dict.keys():
        raise ValueError(
            f"state_dict has none of the model's convolution weights, such as "
            f"{next(iter(layers))!r}, but must have the model's keys"
        )
    for key, layer in layers.items():
        if key in state_dict:
            converted[key] = _converted(key, state_dict[key], layer, layout)
    return converted


def _converted(key: str, weight: Tensor, layer: SparseConvolution, layout: str) -> Tensor:
    axes = _CHANNEL_AXES[layout]
    expected = layer.weight.movedim((0, -1), axes).shape
    if weight.shape != expected:
        raise ValueError(
            f"state_dict[{key!r}] has shape {list(weight.shape)}, but in layout {layout} it must "
            f"have {list(expected)}"
        )
    if layer.conv1x1:  # every version reads this memory as [Cin, Cout], so it must not move
        return weight.reshape(layer.weight.shape)
    return weight.movedim(axes, (0, -1)).contiguous()
