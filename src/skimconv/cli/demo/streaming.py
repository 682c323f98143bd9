"""A video through `sc.Stream`, with some of its frames also run densely."""

import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from torch import Tensor

import skimconv as sc
from skimconv.cli import decoding
from skimconv.cli.demo import video
from skimconv.cli.demo.contest import BACKEND, largest, speed_table
from skimconv.cli.demo.scene import CHANGE_THRESHOLD, picture_of
from skimconv.cli.demo.workloads import ENCODER, batch_of, build_encoder
from skimconv.cli.display import fact_table
from skimconv.cli.errors import errors_of_reading

_CHECK_EVERY = 25  # Dense PyTorch on every frame would take most of the demo's time.


@dataclass
class _Record:
    # For each frame after the first:
    seconds: list[float] = field(default_factory=list)
    changed_shares: list[float] = field(default_factory=list)
    # For each checked frame:
    dense_seconds: list[float] = field(default_factory=list)
    optimized_seconds: list[float] = field(default_factory=list)
    held_differences: list[float] = field(default_factory=list)
    true_differences: list[float] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)


def show(path: Path, limit: int, console: Console) -> None:
    console.print("\nThe video as a stream", style="bold underline")
    with errors_of_reading(path):
        length = decoding.recorded_length(path)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console) as progress, sc.backend(BACKEND):
        task = progress.add_task("Streaming", total=min(length or limit, limit))
        record = _stream(progress.track(islice(_inputs(path), limit), task_id=task))
        count = 1 + len(record.seconds)
        progress.update(task, total=count, completed=count)  # The header may not have known.
    console.print(fact_table(_facts(record)), _times(record))
    if count == limit != length:
        console.print(f"Stopped at {limit} frames; --frames sets how many.")


def _inputs(path: Path) -> Iterator[Tensor]:
    with errors_of_reading(path):
        for pixels in video.frames(path):
            yield batch_of(picture_of(pixels))


def _stream(inputs: Iterable[Tensor]) -> _Record:
    model, record, frames = build_encoder(), _Record(), iter(inputs)
    stream = sc.Stream(model, CHANGE_THRESHOLD)
    frame = held = next(frames)
    out = stream(frame)
    fast, whole_out = sc.optimize(model), torch.empty_like(out)

    def check() -> None:
        expected = model(held)  # Also warms PyTorch up for the timed call.
        record.held_differences.append(largest([expected.sub_(out)]))
        started = time.perf_counter()
        expected = model(frame)
        record.dense_seconds.append(time.perf_counter() - started)
        record.true_differences.append(largest([expected - out]))
        record.peaks.append(largest([expected]))
        fast(held, out=whole_out)  # To warm up.
        started = time.perf_counter()
        fast(frame, out=whole_out)
        record.optimized_seconds.append(time.perf_counter() - started)

    for number, frame in enumerate(frames, 1):
        started = time.perf_counter()
        stream(frame, out=out)
        record.seconds.append(time.perf_counter() - started)
        # The held frame is worked out here again, so that the check owes nothing to the stream.
        changed = (frame - held).abs_().amax(1, keepdim=True) > CHANGE_THRESHOLD
        held = torch.where(changed, frame, held)
        record.changed_shares.append(float(changed.float().mean()))
        if number % _CHECK_EVERY == 0:
            check()
    if len(record.seconds) % _CHECK_EVERY:
        check()
    return record


def _times(record: _Record) -> Table:
    dense, optimized = map(statistics.median, (record.dense_seconds, record.optimized_seconds))
    # A mean, because a median would show only the still frames of a mostly still video.
    return speed_table(dense, optimized, {"sc.Stream, into out=": statistics.mean(record.seconds)})


def _facts(record: _Record) -> dict[str, str]:
    held, true, peak = torch.tensor(
        [record.held_differences, record.true_differences, record.peaks]
    ).amax(1)
    return {
        "Model": f"{ENCODER}, under sc.Stream with threshold {CHANGE_THRESHOLD}",
        "Changed": f"{statistics.mean(record.changed_shares):.1%} of the pixels in a frame",
        "Times": f"for a frame. Dense: median of {len(record.peaks)} checked. Stream: mean of the "
        f"{len(record.seconds)} after the first; slowest {max(record.seconds) * 1e3:.2f} ms",
        "Largest difference": f"{held:.2g} from PyTorch on the held frames, and {true:.2g} on the "
        f"true ones (the price of the threshold), in values up to {peak:.2g}",
    }
