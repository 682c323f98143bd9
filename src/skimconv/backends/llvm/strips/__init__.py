"""A model's pruned layers on maps that stay in strips."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import plan
from skimconv.backends.llvm.dots.epilogue import Epilogue
from skimconv.backends.llvm.plan import Launches, Work
from skimconv.backends.llvm.pruned.kernel import partial_sums
from skimconv.backends.llvm.strips import patches
from skimconv.backends.llvm.strips.kernel import OFFSET_UNIT, strips
from skimconv.backends.llvm.strips.packing import Packing
from skimconv.backends.llvm.strips.restriping import spill_cycles
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.problem import ConvInputs, StripConv
from skimconv.core.region import Region
from skimconv.core.strips import WORD, Strips, words_for
from skimconv.jit.dot import byte_offset
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table
from skimconv.jit.target import current_target

# Rows by columns. Larger ones are no faster, and each more costs a new size compiling and packing.
_TILES = ((1, 7), (1, 4), (1, 1))
_MOST_BLOCK_BYTES = OFFSET_UNIT << 16
_ENTRIES_PER_VISIT = 16  # of a block to a channel; with fewer it is better to outgrow L1
_MOST_SLOTS = 1 << 18  # of all patches, whose tables take a third of a second to make
_MOST_ENTRIES = 2**31 - 1
_SLOWNESS, _SPELLED_SLOWNESS = 1.7, 3.0  # the second, without an instruction for the dot product
_VISIT_CYCLES, _RESULT_CYCLES, _MOVE_CYCLES, _SLOT_CYCLES = 12.0, 5.0, 2.5, 3.0


def layouts(shape: Sequence[int], machine: Machine) -> list[Strips]:
    """For maps of this batch and these spatial sizes."""
    tiles = ((*[1] * len(shape), *each)[-len(shape) :] for each in _TILES)
    lanes = machine.lanes(torch.float32)
    return [Strips((*shape,), tile, lanes) for tile in tiles if tile[0] == 1]


class _Blocking(NamedTuple):
    is_in_place: bool
    inputs: int  # words
    outputs: int  # channels, to a whole word
    slots: int
    block: int  # words
    slices: int

    @classmethod
    def of(cls, problem: StripConv, machine: Machine) -> "_Blocking":
        conv, out, (phase,) = problem.conv, problem.out, problem.conv.geometry.phases()
        is_pointwise = all(a.kernel == a.stride == 1 and not a.before for a in conv.geometry.axes)
        is_in_place, slots = is_pointwise and problem.x == out, patches.slot_count(phase, out.tile)
        inputs, out_words = (words_for(each.shape[1], each.dtype) for each in (conv.x, conv.out))
        outputs = out_words * WORD // conv.out.dtype.itemsize
        word_bytes = slots * machine.vector_bytes
        wanted = _ENTRIES_PER_VISIT * inputs * outputs // max(conv.nonzeros or 0, 1)
        block = min(
            max(machine.l1_bytes // word_bytes, wanted), machine.l2_bytes // 4 // word_bytes
        )
        blocks = ceil_div(inputs, max(block, 1))
        waiting = outputs * out.positions * machine.vector_bytes * (blocks > 1)
        for slices in itertools.count(max(ceil_div(waiting, machine.l2_bytes // 4), 1)):
            tasks = slices * out.count
            if (
                slices >= out_words
                or ceil_div(tasks, machine.threads) * machine.threads <= 1.07 * tasks
            ):
                break
        return cls(
            is_in_place, inputs, outputs, slots, ceil_div(inputs, blocks), min(slices, out_words)
        )


class StripTiles(Launches[StripConv, ConvInputs]):
    name, solves, route, skips = "strips", StripConv, "pruned", False

    @staticmethod
    def estimate(problem: StripConv, machine: Machine) -> Cost | None:
        conv, positions, dtype = problem.conv, problem.out.positions, problem.conv.x.dtype
        geometry, is_native = conv.geometry, dtype == torch.float32 or dtype in machine.dot_products
        if (
            geometry.transposed
            or not conv.is_zero_padded
            or not 0 < (conv.nonzeros or 0) < _MOST_ENTRIES
        ):
            return None
        if not (dtype == torch.uint8 or (is_native and (dtype == torch.float32 or not conv.exact))):
            return None
        if geometry.groups > 1 and conv.weight.shape[1] * dtype.itemsize % WORD:
            return None
        own = _Blocking.of(problem, machine)
        if own.slots * machine.vector_bytes > min(machine.l2_bytes // 4, _MOST_BLOCK_BYTES):
            return None
        if not own.is_in_place and own.slots * problem.out.count > _MOST_SLOTS:
            return None
        each = max((positions + 2) / 2, 4 / partial_sums(positions))
        cycles = (conv.nonzeros or 0) * each * (_SLOWNESS if is_native else _SPELLED_SLOWNESS)
        cycles += ceil_div(own.inputs, own.block) * own.outputs * (_VISIT_CYCLES + 2 * positions)
        cycles += own.outputs * positions * _RESULT_CYCLES
        if not own.is_in_place:
            moves = patches.move_count(geometry.phases()[0], problem.x, problem.out)
            cycles += own.slices * own.inputs * (moves * _MOVE_CYCLES + own.slots * _SLOT_CYCLES)
            cycles += own.inputs * own.slots * spill_cycles(conv.x, machine)
        return Cost.flat(plan.cost(conv, machine, cycles * problem.out.count).whole)

    @lazy
    def _prepared(self) -> tuple[Launch, Packing, Epilogue, _Blocking]:
        problem, machine, conv = self.problem, self.machine, self.problem.conv
        own, (phase,) = _Blocking.of(problem, machine), conv.geometry.phases()
        patch, lanes = patches.patch_of(phase, problem.out.tile), problem.out.lanes
        epilogue, groups = Epilogue(conv, problem.steps), conv.geometry.groups
        packing = Packing(
            conv.x.dtype,
            own.outputs,
            conv.out.shape[1] // groups,
            own.inputs,
            own.inputs // groups,
            own.block,
            own.slots * machine.vector_bytes,
            (*(patch.of_taps * machine.vector_bytes).tolist(),),
        )
        moves: dict[str, Any] = dict.fromkeys(("first_moves", "moves", "picks"))
        x_word = problem.x.positions * lanes
        launch = strips(epilogue.form, patch.of_positions).prepare(
            inputs=own.inputs,
            outputs=own.outputs,
            block_words=own.block,
            x_strip=own.inputs * x_word,
            x_word=x_word,
            out_strip=words_for(conv.out.shape[1], conv.out.dtype) * problem.out.positions * lanes,
            slots=own.slots,
            patches=0 if own.is_in_place else own.block * own.slots * lanes,
            waiting=own.outputs * problem.out.positions * lanes * (own.block < own.inputs),
            padding=problem.steps.x.zero * 0x01010101 if problem.steps else 0,
            slices=own.slices,
            **(
                moves
                if own.is_in_place
                else patches.describe_moves(phase, problem.x, problem.out, own.inputs)
            ),
        )
        return launch, packing, epilogue, own

    def _first_sums(self, inputs: ConvInputs, outputs: int) -> Tensor:
        """They make up for the input's zero."""
        assert inputs.packed is not None
        steps = self.problem.steps
        missed = byte_offset(current_target()) - steps.x.zero if steps else 0
        if (key := ("first sums", missed, outputs)) not in inputs.packed:
            sums = inputs.weight.new_zeros(outputs, dtype=torch.int32)
            if missed:
                sums[: len(inputs.weight)] = inputs.weight.flatten(1).sum(1) * missed
            inputs.packed[key] = sums
        return inputs.packed[key]

    def _cuts(self, starts: Tensor, own: _Blocking) -> Any:
        """Of the output channels, at whole words, into slices of level work."""
        per_word = WORD // self.problem.conv.out.dtype.itemsize
        entries = np.diff(starts.numpy()).reshape(-1, own.outputs // per_word, per_word)
        work = np.cumsum((entries + 2).sum((0, 2)))
        inner = np.searchsorted(work, work[-1] * np.arange(1, own.slices) / own.slices)
        return table([0, *inner * per_word, own.outputs])

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        launch, packing, epilogue, own = self._prepared
        kept: Any = inputs.packed
        if packing not in kept:
            kept[packing] = packing.tables(inputs)
        weights, offsets, starts = kept[packing]
        scales, biases = epilogue.of_channels(inputs, WORD)
        yield (
            launch,
            self.problem.out.count * own.slices,
            {
                "x": inputs.x,
                "out": out,
                "residual": inputs.residual,
                "weights": weights,
                "offsets": offsets,
                "starts": starts,
                "cuts": self._cuts(starts, own),
                "first_sums": self._first_sums(inputs, own.outputs),
                "numbers": epilogue.numbers,
                "scales": scales,
                "biases": biases,
            },
        )
