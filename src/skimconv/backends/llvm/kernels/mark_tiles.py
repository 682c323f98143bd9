"""From a mask of positions to a mask of the pruned kernel's tiles.

`flags` has a byte for each tile, and room for the spare lanes of the last group.
"""

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.types import F32, I8
from skimconv.backends.llvm.kernels.patches import Adjacent, Groups, Patch


@kernel
def mark_tiles(b: Builder) -> None:
    """Flag each tile that holds an active position of `mask`. A task is `task_groups` groups."""
    groups = Groups(b, b.lanes(F32))
    mask, flags = Patch(groups, "mask", I8, Adjacent.LANES), b.pointer("flags", I8)
    task_groups = b.integer("task_groups")
    with b.tasks() as task, b.span(task * task_groups, (task + 1) * task_groups) as group:
        with b.when(group * groups.lanes < groups.tiles):
            groups.move_to(group)
            mask.locate()
            mask.keep_where(mask)
            active = b.variable(mask.counts(0))
            with b.loop(mask.slots) as slot:
                active.set(active | mask.counts(slot))
            flags.store(group * groups.lanes, active.to(I8))
