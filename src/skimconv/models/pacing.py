"""Decides when a stream should run its model whole, as `optimize` would.

That is quicker while most of the model has to be computed anyway, but it keeps no activations, so
going back costs a frame. Only counts and estimates decide, so every run gives the same bits.
"""

_MOST_LOAD = 0.92  # of a whole program's estimate, which gets the close calls
_PATIENCE = 2  # frames in a row, since one alone is a cut
_SHORTEST_WAIT, _LONGEST_WAIT = 16, 128  # frames, until it tries again although nothing is calmer


class Pace:
    def __init__(self) -> None:
        self._busy_frames, self._wait, self._frames_left = 0, _SHORTEST_WAIT, 0
        self._busy_change = 0.0

    def runs_whole(self, change: float) -> bool:
        """For the next frame, which has changed by this share."""
        is_calmer = change <= self._busy_change / 2
        self._frames_left = 0 if is_calmer else max(self._frames_left - 1, 0)
        return self._frames_left > 0

    def note(self, change: float, load: float) -> None:
        """Of a frame that recomputed only what had changed."""
        if load < _MOST_LOAD or not change:
            self._busy_frames, self._wait = 0, _SHORTEST_WAIT
            return
        self._busy_frames += 1
        if self._busy_frames >= _PATIENCE:
            self._busy_change, self._frames_left = change, self._wait + 1
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
