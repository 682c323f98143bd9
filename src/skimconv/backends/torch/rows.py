"""Index work: the active positions of a mask as a list of rows."""

from torch import Tensor

from skimconv.geometry import Walk
from skimconv.operands.layout import rows_of


class ActiveRows:
    """The non-zero positions of booleans [N, 1, *spatial], numbered in row-major order.

    They are counted at once, which waits for the device, and listed only on demand.
    """

    def __init__(self, flags: Tensor) -> None:
        self.flags = flags.contiguous()
        self.count = int(self.flags.count_nonzero())
        self._listed: Tensor | None = None

    @property
    def share(self) -> float:
        return self.count / self.flags.numel()

    def listed(self) -> Tensor:
        if self._listed is None:
            self._listed = self.flags.view(-1).nonzero().view(-1)
        return self._listed

    def of(self, walk: Walk) -> "ActiveRows":
        """Those that are rows of `walk`, in its numbering."""
        flags = rows_of(self.flags, walk)
        return self if flags is self.flags else ActiveRows(flags)
