"""The guard that every test's kernels run under does catch what it is meant to."""

import pytest
import torch

from skimconv.jit.kernel import kernel
from skimconv.jit.types import I64


@kernel
def swap(b):
    numbers, at = b.pointer("numbers", I64), b.integer("at")
    first, _ = b.scratch("first", I64), b.scratch("second", I64)
    with b.tasks() as task:
        old = first[at]
        first[at] = numbers[task]
        numbers[task] = old


def test_scratch_keeps_nothing_from_the_last_launch():
    for _ in range(2):
        numbers = torch.tensor([5])
        swap().launch(1, numbers=numbers, at=7, first=8, second=8)
        assert numbers.view(torch.float32).isnan().all()


def test_a_write_past_the_end_fails():
    with pytest.raises(AssertionError, match="wrote past the end of first"):
        swap().launch(1, numbers=torch.tensor([5]), at=8, first=8, second=8)
