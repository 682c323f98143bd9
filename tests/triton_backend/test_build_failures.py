"""When Triton cannot build a kernel, "auto" warns once and uses PyTorch, and "triton" raises."""

import ctypes
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton", minversion="3.6")

import skimconv as sc
from skimconv import select
from skimconv.backends import autotune
from triton_backend.stand_in import on_stand_in


def without_shared_memory(card):
    ctypes.c_int.in_dll(card._library, "shared_bytes").value = 0
    x, weight = torch.rand(1, 32, 16, 16), torch.rand(32, 32, 1, 1)
    with pytest.raises(RuntimeError, match='backend is "triton", but Triton cannot build direct'):
        sc.conv(x, weight)
    automatic, gpu = select._automatic, SimpleNamespace(is_cpu=False, device=None)
    with (
        sc.backend("auto"),
        mock.patch.object(select, "_automatic", side_effect=lambda _: automatic(gpu)),
        mock.patch.object(autotune, "seconds", lambda call, _: [call(), 1.0][1]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(sc.conv(x, weight), F.conv2d(x, weight))
    assert automatic(x) is select.CPU
    return [str(each.message) for each in caught]


def test_a_kernel_that_the_card_cannot_load(triton_installed):
    (told,) = on_stand_in("sm_80", without_shared_memory)
    assert "plain PyTorch on the GPU, since Triton cannot build direct (OutOfResources" in told
