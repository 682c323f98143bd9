"""What a quantized model needs to outlast a pickle, which names these classes."""

import inspect
import math
from typing import Any

from torch import fx, nn

from skimconv.core import private


class KeepingIntegers(fx.Tracer):
    """Loading traces the code again. PyTorch's tracer would dequantize the weights for good."""

    proxy_buffer_attributes = True


class Guards(nn.Module):
    """An export's conditions on its arguments as text, since its own function has no name."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self.conditions = private.conditions_of(module.get_submodule(private.GUARDS))
        self.names = [*inspect.signature(module.forward).parameters]
        self.structure = private.input_structure_of(module)

    def forward(self, *leaves: Any) -> None:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        scope = {**SYMPY_INTERP, "math": math, "inf": math.inf}
        scope.update(zip(self.names, self.structure.unflatten(leaves)[0], strict=True))
        for condition in self.conditions:
            if not eval(condition, scope):
                raise AssertionError(f"Guard failed: {condition}")


def picklable(module: fx.GraphModule) -> fx.GraphModule:
    private.set_tracer(module.graph, KeepingIntegers)
    if hasattr(module, private.GUARDS):
        setattr(module, private.GUARDS, Guards(module))
    return module
