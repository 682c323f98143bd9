"""Lets calls of one wrapper run side by side, and everything else wait until they have ended."""

import threading


class Lanes:
    """As a context manager, a reentrant lock on the whole wrapper.

    A call that changes nothing shared needs the `gate` only until it has taken a lane, which stands
    for memory that no other call writes meanwhile.
    """

    def __init__(self) -> None:
        self.gate = threading.RLock()
        self._lanes = [threading.RLock()]

    def __enter__(self) -> None:
        self.gate.acquire()
        try:
            self.drain()
        except BaseException:
            self.gate.release()
            raise

    def __exit__(self, *_: object) -> None:
        self.gate.release()

    def drain(self) -> None:
        """Inside the gate, wait for the calls that have passed it."""
        for lane in self._lanes:
            with lane:
                pass

    def take(self) -> int:
        """Inside the gate, the first that is free: so there are only as many as calls at once."""
        for number, lane in enumerate(self._lanes):
            if lane.acquire(blocking=False):
                return number
        self._lanes.append(threading.RLock())
        return self.take()

    def leave(self, number: int) -> None:
        self._lanes[number].release()
