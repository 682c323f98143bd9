"""Once warm, a new mask makes the host neither read the device nor launch anything differently."""

import pytest
import torch

import skimconv as sc
from pruned.cases import pruned_case
from support.cases import case
from support.tensors import integers, random_mask
from triton_backend.networks import SHAPE, every_step
from triton_backend.watching import launches, never_waiting

pytestmark = pytest.mark.usefixtures("triton")

SHARES = 0.5, 0, 1  # the first warms up


def check_alike(call, operands):
    first, *others = operands
    call(first)
    forms = []
    for each in others:
        with launches() as seen, never_waiting():
            call(each)
        forms.append([launch.form for launch in seen])
    assert forms[0]
    assert forms[0] == forms[1]


@pytest.mark.parametrize(
    "problem",
    [
        case((9,), (3,), padding=1, padding_mode="reflect"),
        case((4,), (3,), stride=2, transposed=True),
        case((9,), (3,), 1, 1, groups=3),
        pruned_case((9,), (3,), 2, 2),
    ],
    ids=["dense", "transposed", "depthwise", "pruned"],
)
def test_a_masked_layer_forward_and_backward(problem):
    operands, grad = problem.integers(), integers(*problem.output_shape)
    check_alike(
        lambda mask: problem.gradients(grad, *operands, mask=mask), map(problem.mask, SHARES)
    )


def test_masked():
    part, x = sc.Masked(every_step()), torch.randn(SHAPE)
    check_alike(lambda mask: part(x, mask=mask), [random_mask(7, share=each) for each in SHARES])


def test_stream():
    video, x = sc.Stream(every_step(), 0.1, layer_thresholds={"3": 0.01}), torch.randn(SHAPE)
    video(x)
    check_alike(video, [x := x + random_mask(14, share=each) for each in SHARES])


@pytest.mark.parametrize("read", [int, bool, lambda x: torch.equal(x, x), lambda x: x[x > 0]])
def test_the_trap_springs(read):
    with pytest.raises(AssertionError, match="the host waits"), never_waiting():
        read(torch.ones(1))
