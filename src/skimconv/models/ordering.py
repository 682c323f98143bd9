"""Makes calls take turns on a GPU too. A lock orders only their launches, not their streams."""

from collections.abc import Iterable

import torch


class CallOrder:
    """Does nothing while a CUDA graph is captured: whoever replays it orders that."""

    def __init__(self) -> None:
        self._latest: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.Event]] = {}
        self._streams: set[torch.cuda.Stream] = set()

    def begin(self, devices: Iterable[torch.device]) -> list[torch.cuda.Stream]:
        """The current streams, which now wait for the last call. Pass them to `end`.

        There are none while a CUDA graph is captured.
        """
        if torch.cuda.is_current_stream_capturing():
            return []
        streams = [torch.cuda.current_stream(device) for device in devices]
        self._catch_up(streams)
        return streams

    def end(self, streams: Iterable[torch.cuda.Stream]) -> None:
        for stream in streams:
            self._latest[stream.device] = stream, stream.record_event()
            self._streams.add(stream)

    def before_freeing(self) -> None:
        """Memory goes back to the stream that allocated it, which may not be its last user."""
        if len(self._streams) > 1 and not torch.cuda.is_current_stream_capturing():
            self._catch_up(self._streams)

    def _catch_up(self, streams: Iterable[torch.cuda.Stream]) -> None:
        for stream in streams:
            if (latest := self._latest.get(stream.device)) is not None and latest[0] != stream:
                stream.wait_event(latest[1])
