"""S6: masked pretraining, whose encoder holds only the visible patches."""

from benchmarks.case import Case
from benchmarks.workloads.pretraining import MaskedPretraining, times_mask, with_mask_argument

# ConvNeXt-V2's smallest encoder.
DEPTHS, WIDTHS = (2, 2, 6, 2), (40, 80, 160, 320)

CASES = tuple(
    Case(
        "S6",
        f"ConvNeXt-V2 Atto, a pretraining step at batch 8, 40% visible, against {name}",
        MaskedPretraining(peer, DEPTHS, WIDTHS, batch=8),
    )
    for name, peer in [("dense times mask", times_mask), ("mask=", with_mask_argument)]
)
