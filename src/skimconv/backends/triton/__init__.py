"""GPU kernels, written in Triton. This module says where they can run, without needing Triton."""

import functools
import importlib.util
import sys

import torch

_OLDEST_VERSION = (3, 6)
_OLDEST_NVIDIA = (8, 0)
_AMD_FAMILIES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on tensors of `device`, or None."""
    if device.type not in ("cpu", "cuda"):
        return "it runs on CUDA and ROCm devices only"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed: `pip install triton`"
    try:
        import triton
    except Exception as error:  # noqa: BLE001  (it also loads a library)
        return f"Triton cannot be imported: {error}"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_VERSION:
        return f"it needs Triton 3.6 or newer, not {triton.__version__}"
    if triton.knobs.runtime.interpret:
        return None
    if device.type == "cpu":
        return "CPU tensors need its interpreter: start Python with TRITON_INTERPRET=1"
    if sys.platform != "linux":
        return "it runs on Linux only"
    return _card_obstacle(device) or _driver_obstacle()


def _card_obstacle(device: torch.device) -> str | None:
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        is_known = card.gcnArchName.startswith(_AMD_FAMILIES)
        return None if is_known else f"Triton does not support {card.gcnArchName}"
    if (card.major, card.minor) < _OLDEST_NVIDIA:
        return f"it needs a card of sm_80 or newer, not sm_{card.major}{card.minor}"
    return None


def _driver_obstacle() -> str | None:
    """Triton builds a small launcher with the system's C compiler, which a container may lack."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # noqa: BLE001  (it raises whatever its compiler or linker does)
        return f"Triton cannot start: {error}"
    return None


def describe() -> dict[str, str]:
    """What the kernels run on, for people."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {
        f"GPU {device.index}": f"{torch.cuda.get_device_name(device)}, "
        + (f"plain PyTorch ({reason})" if (reason := obstacle(device)) else "Triton kernels")
        for device in devices
    } or {"GPU": "none"}
