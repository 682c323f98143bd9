"""The activations that kernels can apply to a sum before they store it."""

from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal[
    "identity",
    "clamp",
    "leaky_relu",
    "hardsigmoid",
    "hardswish",
    "sigmoid",
    "silu",
    "tanh",
    "gelu",
    "gelu_tanh",
]


class Activation(NamedTuple):
    """`numbers` are the bounds of "clamp" or the slope of "leaky_relu". NaN stays NaN.

    The kinds from "sigmoid" on are polynomials of float32 accuracy, so not for float64.
    """

    kind: Kind = "identity"
    numbers: tuple[float, ...] = ()

    @property
    def is_exact(self) -> bool:
        return self.kind in ("identity", "clamp", "leaky_relu", "hardsigmoid", "hardswish")


IDENTITY = Activation()
RELU = Activation("clamp", (0.0, float("inf")))
