"""Catches kernels that read scratch before they write it, or write past its end."""

import contextlib
import threading
from unittest import mock

import numpy as np

from skimconv.jit import kernel
from skimconv.jit.builder import Kind
from skimconv.jit.threads import Header

_FILLER = 0xFF  # NaN in every floating-point type, and -1 as an integer
_CANARY_BYTES = 256


@contextlib.contextmanager
def guarded_scratch():
    """Launches prepared inside start on scratch full of NaN, with canaries behind each array."""
    prepare, launch = kernel.Launch.__init__, kernel.Launch.__call__
    latest = threading.local()

    def prepare_with_canaries(self, variant, fixed):
        arrays = [
            (at, name, element.size)
            for at, (name, kind, element) in enumerate(variant.parameters, len(Header))
            if kind is Kind.SCRATCH
        ]
        longer = {name: fixed[name] + _CANARY_BYTES // size for _, name, size in arrays}
        prepare(self, variant, fixed | longer)
        self._fixed = fixed
        self.canaries = {name: self._words[at] + fixed[name] * size for at, name, size in arrays}

    def allocate_filled(team, size):
        made = kernel.new_scratch(team, size)
        latest.scratch = made.owner[made.address - made.owner.ctypes.data :][: team * size]
        latest.scratch.fill(_FILLER)
        return made

    def launch_and_check(self, tasks, **arguments):
        launch(self, tasks, **arguments)
        if tasks:
            for name, start in getattr(self, "canaries", {}).items():
                by_thread = latest.scratch.reshape(-1, self.scratch_bytes)
                is_intact = np.all(by_thread[:, start : start + _CANARY_BYTES] == _FILLER)
                assert is_intact, f"{self._variant.title} wrote past the end of {name}"

    methods = {"__init__": prepare_with_canaries, "__call__": launch_and_check}
    with mock.patch.multiple(kernel.Launch, **methods):
        with mock.patch.object(kernel, "scratch_for", allocate_filled):
            yield
