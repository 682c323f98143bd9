"""The safetensors file around a description and its tensors: version, checksum, atomic writing."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from skimconv.compiler.saving.literals import DTYPES

VERSION = 1
MOST_CHARACTERS = 1 << 25  # of a description
MOST_TENSORS = 1 << 17
_FORMAT = "skimconv"
_BITS = ".bits"  # after the name of ascending integers that are stored as a bitmap


def write(path: Path, description: str, tensors: Sequence[Tensor]) -> None:
    """The file is whole, or as it was before."""
    import safetensors.torch

    if len(description) > MOST_CHARACTERS or len(tensors) > MOST_TENSORS:
        raise ValueError(_too_large(len(description), len(tensors)))
    stored = dict(_stored(str(number), x) for number, x in enumerate(tensors))
    metadata = {"format": _FORMAT, "version": str(VERSION), "description": description}
    metadata["checksum"] = checksum(description, stored)
    content, path = safetensors.torch.save(stored, metadata), path.resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is no regular file, and would be replaced by one")
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            # The only mode of Windows is read-only, and such a draft could not be deleted.
            if path.is_file() and os.name == "posix":
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None  # not the draft's name
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[str, list[Tensor]]:
    import safetensors

    path.open("rb").close()  # for Python's own errors, which name the cause
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            description = _checked_description(metadata, len(names))
            # Copies, since a mapped file that is overwritten would end the process.
            stored = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, RuntimeError, TypeError, AttributeError) as error:
        advice = ": load_onnx reads ONNX files" if path.suffix == ".onnx" else f" ({error})"
        raise ValueError(f"it is damaged, or no safetensors file{advice}") from None
    if any(x.dtype not in DTYPES.values() for x in stored.values()):
        raise ValueError("it is damaged: a tensor has a dtype that saved models do not have")
    if metadata.get("checksum") != checksum(description, stored):
        raise ValueError("it is damaged: its checksum does not match")
    return description, [_restored(str(number), stored) for number in range(len(stored))]


def checksum(description: str, stored: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(stored):
        x = stored[name]
        digest.update(f"\n{name} {x.dtype} {[*x.shape]}\n".encode())
        digest.update(x.flatten().view(torch.uint8).numpy().data if x.numel() else b"")
    return digest.hexdigest()


def _checked_description(metadata: Mapping[str, str], tensors: int) -> str:
    if metadata.get("format") != _FORMAT:
        raise ValueError("it is a safetensors file, but not one that skimconv.save wrote")
    if (version := metadata.get("version", "")) != str(VERSION):
        is_newer = version.isdecimal() and len(version) < 10 and int(version) > VERSION
        advice = "it is newer, so upgrade skimconv" if is_newer else "it is damaged"
        raise ValueError(f"its format has version {version[:20]!r}, not {VERSION}: {advice}")
    description = metadata.get("description", "")
    if len(description) > MOST_CHARACTERS or tensors > MOST_TENSORS:
        raise ValueError(_too_large(len(description), tensors))
    return description


def _too_large(characters: int, tensors: int) -> str:
    return (
        f"it has a description of {characters:,} characters and {tensors:,} tensors, but the "
        f"limits are {MOST_CHARACTERS:,} and {MOST_TENSORS:,}"
    )


def _stored(name: str, x: Tensor) -> tuple[str, Tensor]:
    x = x.resolve_neg().to("cpu", copy=True, memory_format=torch.contiguous_format)
    is_list = x.dtype == torch.int64 and x.ndim == 1 and len(x) > 1
    if not (is_list and x[0] >= 0 and x[-1] < 64 * len(x) and (x[1:] > x[:-1]).all()):
        return name, x
    flags = np.zeros(int(x[-1]) + 1, bool)
    flags[x.numpy()] = True
    return name + _BITS, torch.from_numpy(np.packbits(flags, bitorder="little"))


def _restored(name: str, stored: Mapping[str, Tensor]) -> Tensor:
    if (x := stored.get(name)) is not None:
        return x.view(torch.uint8) != 0 if x.dtype == torch.bool else x
    if (bits := stored.get(name + _BITS)) is None or (bits.dtype, bits.ndim) != (torch.uint8, 1):
        raise ValueError(f"it is damaged: tensor {name} is missing")
    flags = np.unpackbits(bits.numpy(), bitorder="little").view(bool)
    return torch.from_numpy(np.flatnonzero(flags))
