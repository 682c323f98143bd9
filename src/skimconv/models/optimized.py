"""`optimize`."""

from typing import Any

from torch import nn

from skimconv.core.private import eager
from skimconv.core.problem import Mode
from skimconv.models.wrapper import Request, Wrapper, masks_and_outs


class Optimized(Wrapper):
    """What `optimize` returns."""

    _mode = Mode.WHOLE

    @eager
    def forward(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """The model's result. `out` mirrors its structure, and receives it."""
        return self._call(inputs, named, None, out)

    def _answer(self, request: Request, mask: object, out: object) -> Any:
        if (capture := request.capture) is None:
            return self._answer_uncaptured(request, None, out)
        values, structure = capture.graph.outputs, capture.trace.results
        _, outs = masks_and_outs(structure, values, request.inputs, None, out)
        return structure.filled(self._whole(request, request.inputs, outs))


def optimize(model: nn.Module, *, exact: bool = False, strict: bool = False) -> Optimized:
    """`model` for inference: fused, with each layer on its best route and memory planned once.

    The weights are copied now, and `model`, which must be in evaluation mode, is never changed.
    The first call with each combination of input shapes captures the model.

    Args:
        exact: Use nothing that rounds more than a direct sum does: neither Winograd's algorithm
            nor weights with a scale folded in. It is slower.
        strict: Raise a `RuntimeError` where any part of the model would run uncaptured.
    """
    return Optimized(model, exact=exact, strict=strict)
