"""A tiny kernel, for testing the machinery around kernels, and a view of which kernels run."""

import contextlib
from unittest import mock

import torch

from skimconv.jit.chain import Chain
from skimconv.jit.kernel import Kernel, Launch, kernel
from skimconv.jit.types import I64


def new_kernel():
    """A kernel that this process has not built yet, though its code is the same each time."""

    @kernel
    def add(b, AMOUNT):
        numbers = b.pointer("numbers", I64)
        with b.tasks() as task:
            numbers[task] += AMOUNT

    return add


def check_kernel(add, amount=1, tasks=5):
    numbers = torch.arange(tasks + 1)
    add(amount).launch(tasks, numbers=numbers)
    assert numbers.tolist() == [*range(amount, amount + tasks), tasks]


@contextlib.contextmanager
def variants_used():
    """Yields a set that gathers each kernel asked for, with its compile-time parameters."""
    used, original = set(), Kernel.__call__

    def record(self, *parameters, **named):
        used.add((self, parameters, tuple(named.items())))
        return original(self, *parameters, **named)

    with mock.patch.object(Kernel, "__call__", record):
        yield used


@contextlib.contextmanager
def kernels_launched():
    """Yields a set that gathers the name of each kernel that runs, from an earlier plan too."""
    names, original = set(), Launch.__call__

    def record(self, tasks, **arguments):
        names.add(self._variant.title.partition("(")[0])
        original(self, tasks, **arguments)

    def record_links(self, *addresses):
        run_chain(self, *addresses)
        names.update(each._variant.title.partition("(")[0] for each in self.launches)

    run_chain = Chain.__call__
    with (
        mock.patch.object(Launch, "__call__", record),
        mock.patch.object(Chain, "__call__", record_links),
    ):
        yield names
