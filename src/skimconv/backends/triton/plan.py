"""What the GPU's plans share. Their estimates only decide where nothing can be timed."""

from dataclasses import replace

from skimconv.backends.torch import dense
from skimconv.core.activation import IDENTITY
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.problem import Conv


def beside_pytorch(conv: Conv, machine: Machine, slowness: float) -> Cost:
    """So many times its dense convolution, but next to nothing under an empty mask."""
    plain = replace(conv, activation=IDENTITY, has_residual=False)  # our epilogue is free
    whole = slowness * dense.cost(plain, machine).whole
    return Cost(whole, whole / 1000, whole)
