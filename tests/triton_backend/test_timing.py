import contextlib
from unittest import mock

import pytest
import torch

from skimconv.backends import autotune
from skimconv.core import private


class Timeline:
    """A device that runs its queue in order, and a host that takes time to fill it. In seconds."""

    def __init__(self, monkeypatch):
        self.host = self.device = 0.0
        monkeypatch.setattr(private, "keep_gpu_busy", lambda cycles: self.launch(0, cycles / 2e9))
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: self.event())
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)

    def launch(self, host, device):
        self.host += host
        self.device = max(self.device, self.host) + device

    def event(self):
        event = mock.Mock()
        event.record = lambda: setattr(event, "time", max(self.device, self.host))
        event.query = lambda: event.time <= self.host
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.time))
        event.elapsed_time = lambda end: 1000 * (end.time - event.time)
        return event


@pytest.mark.parametrize("host", [1e-5, 5e-3])
def test_neither_the_hosts_time_nor_compiling_counts(host, monkeypatch):
    timeline, compiling = Timeline(monkeypatch), [1.0]

    def call():
        timeline.launch(compiling.pop() if compiling else host, 2e-5)
        timeline.launch(host, 1e-5)

    assert autotune.seconds(call, torch.device("cuda")) == pytest.approx(3e-5)


def test_a_call_that_waits_for_the_device_is_still_timed(monkeypatch):
    timeline = Timeline(monkeypatch)

    def call():
        timeline.host = max(timeline.host, timeline.device)
        timeline.launch(1e-4, 1e-5)

    assert autotune.seconds(call, torch.device("cuda")) == pytest.approx(11e-5)


def test_a_count_made_in_inference_mode_serves_outside_it():
    with torch.inference_mode():
        count = autotune.LatestCount(7, torch.zeros(1, dtype=torch.int32))
    assert count.read() == 7
    count.request(torch.tensor([9], dtype=torch.int32))
    assert count.read() == 9
