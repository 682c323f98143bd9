"""Running one algorithm on a problem of the test's own, with no selector that could avoid it.

Operands lie against an unreadable page, results start as NaN, and even tiny work is cut into tasks.
"""

import contextlib
import dataclasses
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.torch.epilogue import finished
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import spec_of
from skimconv.core.problem import Apply, Conv, ConvInputs, Fused, Mode
from skimconv.geometry import Axis, Geometry
from skimconv.jit.target import TARGETS, current_target, host_cpu, host_target
from support import reference
from support.cases import Case
from support.compare import assert_exact, is_evidence
from support.tensors import GUARDED_SIDES, channels_last, guarded, integers, random_mask

_THREADS = 1, 3
CLAMP = Activation("clamp", (-9.0, 20.0))
SMALL_CACHES = {"l1_bytes": 4 << 10, "l2_bytes": 32 << 10}  # so that small maps take many blocks
planar = torch.Tensor.contiguous


def runnable(target):
    """With its own instructions if the host has them: some lack masked loads and stores."""
    host, features = host_cpu(), target.cpu.features.replace("+", " ").replace(",", " ").split()
    if target.cpu.is_arm or host.is_arm or not all(map(host.has, features)):
        return target.on_host()
    return target._replace(cpu=target.cpu._replace(triple=host.triple))


RUNNABLE = [runnable(target) for target in TARGETS]
_BASELINE = RUNNABLE[-1]


def _variants(pairs):
    names = [
        f"{target.machine.name}-{str(dtype).removeprefix('torch.')}" for target, dtype in pairs
    ]
    return pytest.mark.parametrize(("target", "dtype"), pairs, ids=names, indirect=["target"])


_SINGLE = [(target, torch.float32) for target in RUNNABLE]
# The other dtypes take turns on the targets, since each pair compiles kernels of its own.
_HALF = [(host_target(), torch.bfloat16), (RUNNABLE[0], torch.float16)]
each_target = _variants(_SINGLE)
each_narrow_variant = _variants(_SINGLE + _HALF)
each_variant = _variants([*_SINGLE, *_HALF, (_BASELINE, torch.float64)])


def lanes_of(dtype):
    return current_target().machine.lanes(dtype)


def cropped(tensor):
    """The middle of a channels-last map whose border is NaN."""
    batch, channels, *spatial = tensor.shape
    room = tensor.new_full((batch, *(size + 2 for size in spatial), channels), math.nan)
    return room.movedim(-1, 1)[(..., *[slice(1, -1)] * len(spatial))].copy_(tensor)


def expanded(tensor):
    """All samples in the memory of the first. `tensor` takes these values too."""
    tensor[1:] = tensor[:1]
    return channels_last(tensor[:1]).expand(tensor.shape)


@contextlib.contextmanager
def _team(threads, caches):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mock.patch.object(tiling, "_LEAST_TASK_PRODUCTS", 1):
            yield dataclasses.replace(current_target().machine, threads=threads, **caches)
    finally:
        torch.set_num_threads(before)


def _run(algorithm, problem, inputs, out, mask, threads, caches):
    with _team(threads, caches) as machine:
        assert algorithm.estimate(problem, machine) is not None, f"{algorithm.name} refuses"
        region = None if mask is None else LlvmRegion(mask)
        algorithm.prepare(problem, machine).run(inputs, out, region)


def _blank(shape, dtype, lay_out, side):
    return guarded(lay_out(torch.full(shape, math.nan, dtype=dtype)), side)


def _mask(shape, share):
    return None if share is None else random_mask(shape[0], 1, *shape[2:], share=share)


def _compare(out, expected, mask, tolerance):
    expected = expected if mask is None else expected.where(mask, math.nan)
    if tolerance:
        close = {"rtol": max(tolerance, torch.finfo(out.dtype).eps), "atol": tolerance}
        torch.testing.assert_close(out.double(), expected, equal_nan=True, **close)
    else:
        assert_exact(out, expected.to(out.dtype))


def applied(algorithm, operation, inputs, out):
    """`out`, after one run on one thread."""
    problem = Apply(operation, (*map(spec_of, inputs),), spec_of(out))
    _run(algorithm, problem, inputs, out, None, 1, {})
    return out


def check_apply(
    algorithm, operation, inputs, expected, lay_out, *, share=None, tolerance=0, dtype=None
):
    """`expected` is float64, and `lay_out` is the result's. Threads must not change a bit."""
    assert is_evidence(expected)
    mask, results = _mask(expected.shape, share), []
    for side, threads in zip(GUARDED_SIDES, _THREADS, strict=True):
        given = [guarded(each, side) if 0 not in each.stride() else each for each in inputs]
        out = _blank(expected.shape, dtype or inputs[0].dtype, lay_out, side)
        problem = Apply(operation, (*map(spec_of, given),), spec_of(out))
        _run(algorithm, problem, given, out, mask, threads, {})
        _compare(out, expected, mask, tolerance)
        results.append(out)
    assert_exact(*results)


class Layer(NamedTuple):
    case: Case
    activation: Activation = IDENTITY
    has_residual: bool = False
    has_bias: bool = True

    @property
    def geometry(self):
        case = self.case
        stride, dilation, padding = (
            reference.per_axis(case.options.get(name, otherwise), len(case.kernel))
            for name, otherwise in (("stride", 1), ("dilation", 1), ("padding", 0))
        )
        before = [each[0] if isinstance(each, tuple) else each for each in padding]
        axes = map(Axis, case.spatial, case.output_shape[2:], case.kernel, stride, dilation, before)
        return Geometry((*axes,), case.groups, case.transposed)

    def posed(self, x, exact_x, out):
        """Its problem and inputs, and its result for `exact_x`, in float64."""
        _, weight, bias = self.case.integers(out.dtype, most=2)
        bias, residual = bias if self.has_bias else None, None
        if self.has_residual:
            residual = guarded(out, "end").copy_(integers(*out.shape))
        y = torch.from_numpy(self.case.expected(exact_x, weight, bias))
        problem = Conv(
            *map(spec_of, (x, weight, out)),
            self.geometry,
            is_into=True,
            activation=self.activation,
            has_residual=self.has_residual,
            mode=Mode.WHOLE,
        )
        inputs = ConvInputs(x, weight, bias, None, residual, {})
        return problem, inputs, finished(y, residual, self.activation)


def check_convolutions(
    algorithm,
    layers,
    dtype,
    lay_in=channels_last,
    lay_out=channels_last,
    *,
    before=None,
    share=None,
    tolerance=0,
    **caches,
):
    """On whole numbers. Several `layers` are one fused problem, as are one and a formula `before`.

    That is the formula, its inputs and its result.
    """
    for side, threads in zip(GUARDED_SIDES, _THREADS, strict=True):
        x = expected = integers(*layers[0].case.shapes[0], dtype=dtype, most=2)
        x, parts = lay_in(x), []
        x = x if 0 in x.stride() else guarded(x, side)
        if before is not None:
            formula, inputs, expected = before
            inputs = [guarded(each, side) for each in inputs]
            parts.append((Apply(formula, (*map(spec_of, inputs),), spec_of(x)), inputs))
        for layer in layers:
            own = lay_out if layer is layers[-1] else channels_last
            out = _blank(layer.case.output_shape, dtype, own, side)
            problem, inputs, expected = layer.posed(x, expected, out)
            parts.append((problem, inputs._replace(x=None) if parts else inputs))
            x = out
        if len(parts) > 1:
            problems, inputs = zip(*parts, strict=True)
            problem = Fused(problems)
        assert is_evidence(expected)
        mask = _mask(out.shape, share)
        _run(algorithm, problem, inputs, out, mask, threads, caches)
        _compare(out, expected, mask, tolerance)
