"""What autocast, autograd and tracing ask of a public function, whatever its operands."""

import torch
from torch import Tensor

from skimconv.core import private


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_meta
    if eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_not_traced() -> None:
    """A trace would keep the example's output size, and be silently wrong for other inputs."""
    if private.tracing_state() is not None:
        raise RuntimeError(
            "skimconv does not support torch.jit.trace: use torch.export or torch.compile"
        )


def check_no_gradient(**tensors: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(
                    f"{name} requires grad, but a call with out= records no gradient: "
                    "call it under torch.no_grad(), or leave out= away"
                )
