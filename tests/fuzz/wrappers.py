"""Sequences of calls to `optimize`, `Masked` and `Stream`, against the model in eager PyTorch."""

import contextlib
import functools
import math
import operator
import warnings
from unittest import mock

import torch

import skimconv as sc
from fuzz import operands
from fuzz.graphs import Graph, Step, random_graph, takes
from skimconv.core.problem import Mode
from skimconv.nn.copying import independent_copy

_DTYPES = {torch.float32: 11, torch.bfloat16: 4, torch.float16: 3, torch.float64: 2}
_SPOILERS = (math.nan, math.nan, math.inf, -math.inf, 3e4, -1e9, 1e30)
_NAN, _HUGE = 0xFF, 0x7B  # bytes, in every floating-point type
# Of an output's largest value, beside eight times the error that eager PyTorch itself makes.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Trial:
    """One random model, and how its results are judged."""

    def __init__(self, draw):
        self.draw, self.dtype, rank = (
            draw,
            draw.weighted(_DTYPES),
            draw.weighted({1: 1, 2: 8, 3: 1}),
        )
        spatial = [draw.randint(*[(5, 90), (14, 52), (4, 16)][rank - 1]) for _ in range(rank)]
        self.shape = draw.choice([1, 1, 2, 3]), draw.choice([1, 3, 3, 16, 16, 17]), *spatial
        self.exact = draw.chance(0.15)
        draw.note(dtype=self.dtype, shape=self.shape, exact=self.exact)
        self.model = random_graph(draw, self.noise())
        self._precise = independent_copy(self.model).double()
        self._shapes = [self.shape]
        if draw.chance(0.4):
            spatial = [size + draw.choice([0, -4, 1, 8, 12]) for size in spatial]
            self.shape = draw.choice([1, 2, 4]), self.shape[1], *spatial
            if (
                min(spatial) > 0
                and self.shape not in self._shapes
                and takes(self.model, self.noise())
            ):
                self._shapes += [self.shape, self._shapes[0]]

    def sizes(self):
        """Its shape changes, if the model takes another, and then changes back."""
        for shape in self._shapes:
            self.shape = shape
            self.draw.note(shape=shape)
            yield

    def noise(self):
        return torch.randn(self.shape).to(self.dtype)

    def laid_out(self, x):
        return operands.laid_out(self.draw, "x", x)

    def some_pixels(self):
        return operands.flags(self.draw, (self.shape[0], 1, *self.shape[2:]))

    def spoiled(self, x):
        value = torch.tensor(self.draw.choice(_SPOILERS)).to(self.dtype)
        where = self.some_pixels() & (torch.rand(self.shape) < self.draw.choice([0, 0.002, 0.1, 1]))
        where.view(-1)[self.draw.randrange(where.numel())] = True
        return torch.where(where, value, x)

    def check(self, results, x, masks=None, kept=0, tolerance=0):
        pairs = zip(results, self.model(x), self._precise(x.double()), strict=True)
        for number, (result, eager, precise) in enumerate(pairs):
            assert precise.isfinite().all()
            scale = max(float(precise.abs().max()), 0.1)
            share = max(_TOLERANCES[self.dtype], 10 * tolerance)  # float64 shows what is held
            limit = 8 * float((eager - precise).abs().max()) + share * scale
            mask = torch.tensor(True) if masks is None or masks[number] is None else masks[number]
            assert (result.masked_select(~mask) == kept).all()
            torch.testing.assert_close(result, torch.where(mask, eager, kept), rtol=0, atol=limit)


def _poison(wrapped, x, byte):
    """Fill every buffer that a call with `x` will use."""
    request = wrapped._request((x,), {})
    if request.capture is not None:
        for mode in wrapped._mode, Mode.WHOLE:
            program = wrapped._planned_once(request, mode)
            for buffer in program.buffers.values():
                buffer.untyped_storage().fill_(byte)


def _optimize(trial, fast):
    if trial.draw.chance(0.5):
        fast(trial.spoiled(trial.noise()))
    for _ in range(2):  # the second call replays the first one's launches
        _poison(fast, x := trial.laid_out(trial.noise()), _NAN)
        trial.check(fast(x), x)


def _masked(trial, part):
    draw, examples = trial.draw, trial.model(trial.noise())
    for _ in range(2):
        x, kept, found = trial.laid_out(trial.noise()), draw.choice([0, 7]), []
        masks = [
            None if draw.chance(0.1) else operands.flags(draw, (len(y), 1, *y.shape[2:]))
            for y in examples
        ]
        if draw.chance(0.3):
            part(trial.spoiled(x), mask=masks)
        for byte in _NAN, _HUGE:
            _poison(part, x, byte)
            outs = [y.new_full(y.shape, kept) for y in examples] if kept else None
            found.append(part(x, mask=masks, out=outs))
        trial.check(found[0], x, masks, kept)
        torch.testing.assert_close(*found, rtol=0, atol=0)


def _stream(trial, video):
    draw, frame, held, threshold = trial.draw, trial.noise(), None, video.threshold
    _poison(video, frame, _NAN)
    for is_spoiled in [*(draw.chance(0.45) for _ in range(4)), False]:
        if draw.chance(0.7):
            frame = torch.where(trial.some_pixels(), trial.noise(), frame)
        x = trial.laid_out(trial.spoiled(frame) if is_spoiled else frame)
        if held is not None:
            is_near = (x.double() - held.double()).abs() <= threshold
            held = torch.where(is_near.all(1, keepdim=True), held, x)
        held = torch.empty_like(x).copy_(x if held is None else held)
        results = video(x)
        if not is_spoiled:
            trial.check(results, held, tolerance=video.tolerance)


def _spreading(conv, x, *others):
    """PyTorch's convolution at its worst: one NaN or infinity reaches every output."""
    return conv(x, *others).add_(torch.where(x.isfinite().all(), 0, math.nan))


def _conditions(draw):
    """What other machines would bring about."""
    spreading = functools.partial(_spreading, torch.convolution)
    return [mock.patch.object(torch, "convolution", spreading)] if draw.chance(0.6) else []


def graph(draw):
    with torch.no_grad():
        trial = Trial(draw)
    with contextlib.ExitStack() as stack:
        for patch in _conditions(draw):
            stack.enter_context(patch)
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        stack.enter_context(torch.inference_mode(draw.chance(0.3)))
        stack.enter_context(torch.no_grad())
        stream = functools.partial(
            sc.Stream, threshold=draw.choice([0, 0, 0.25]), tolerance=draw.choice([0, 0, 1e-7])
        )
        for calls, wrap in (_optimize, sc.optimize), (_masked, sc.Masked), (_stream, stream):
            draw.note(calls=calls.__name__)
            wrapped = wrap(trial.model, exact=trial.exact)
            for _ in trial.sizes():
                calls(trial, wrapped)
    assert [str(each.message) for each in caught if each.category is RuntimeWarning] == []


@torch.no_grad()
def arithmetic(draw):
    """Without a sum in it, a model gives eager PyTorch's very numbers, even before a `floor`."""
    dtype, steps = draw.weighted(_DTYPES), []
    for source in range(draw.randint(1, 4)):
        number = draw.choice([41, 3, 0.1, 255, 101325, -1.5, 0.25, 32768, 12582912, 1e-6])
        operation = draw.choice([operator.add, operator.sub, operator.mul, operator.truediv])
        operands_in_order = slice(None, None, draw.choice([1, 1, -1]))

        def function(x, operation=operation, number=number, order=operands_in_order):
            return operation(*(x, number)[order])

        steps.append(Step(f"{operation.__name__} {number} {operands_in_order}", [source], function))
    steps.append(Step("end", [len(steps)], draw.choice([torch.floor, torch.relu, torch.clone])))
    draw.note(dtype=dtype, steps=list(map(str, steps)))
    model, x = Graph(steps, [len(steps)]).eval(), 41 * torch.randint(-2500, 2500, (2, 9, 5, 6))
    x = operands.laid_out(draw, "x", (x / draw.choice([1, 41, 64])).to(dtype))
    torch.testing.assert_close(sc.optimize(model)(x), model(x), rtol=0, atol=0, equal_nan=True)
