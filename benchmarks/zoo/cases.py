"""The cases beyond Z1 by name, and the names that stand for several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.timing import Budget
from benchmarks.zoo import callers, drift, extremes, loading, masked, video
from benchmarks.zoo.networks import NETWORKS, OTHERS
from benchmarks.zoo.outcome import Outcome
from benchmarks.zoo.start_up import PRUNED_RESNET

START_UP = "z5:start"
ROWS = {
    "z2": [f"z2:{key}" for key in masked.MASKED_CASES],
    "z3": ["z3:indoor", "z3:still", "z3:fastestdet"],
    "z4": [f"z4:{key}" for key in NETWORKS],
    "z5": [START_UP, "z5:load"],
    "callers": [f"callers:{key}" for key in callers.CALLERS_CASES],
}
_QUICK_FRAMES = 11


def cases(is_quick: bool, tolerances: Sequence[float] = ()) -> dict[str, Callable[[], Outcome]]:
    """Without `tolerances`, each row takes its own."""
    found: dict[str, Callable[[], Outcome]] = {}
    budget = Budget(1, 1, 10) if is_quick else Budget(12, 3, 100)
    for key, case in masked.MASKED_CASES.items():
        found[f"z2:{key}"] = partial(masked.measure_masked, case, budget)
    for key, scene in video.VIDEO_CASES.items():
        length = _QUICK_FRAMES if is_quick else scene.clip.length
        chosen = tolerances or scene.detector.tolerances
        found[f"z3:{key}"] = partial(video.measure_video, scene, chosen, length)
    budget = Budget(0.5, 1, 3) if is_quick else Budget(10, 8, 60)
    for key, network in (NETWORKS | OTHERS).items():
        chosen = tolerances or extremes.TOLERANCES
        found[f"z4:{key}"] = partial(extremes.measure_extremes, network, chosen, budget)
    found["z5:load"] = partial(loading.measure_loading, PRUNED_RESNET, 1 if is_quick else 5)
    budget, turn_seconds = (Budget(0, 2, 2), 0.1) if is_quick else (Budget(15, 9, 100), 0.4)
    for key, shared in callers.CALLERS_CASES.items():
        found[f"callers:{key}"] = partial(callers.measure_callers, shared, budget, turn_seconds)
    clip = drift.SHORT_CLIP if is_quick else drift.WHOLE_CLIP
    found["drift"] = partial(drift.measure_drift, clip, tolerances or drift.TOLERANCES)
    return found
