"""What a quantized model needs to outlast a pickle, which names these classes."""

import inspect
import math
from typing import Any

from torch import fx, nn

from skimconv.core import private

_LEAVES = "_leaves"


class KeepingIntegers(fx.Tracer):
    """Loading traces the code again. PyTorch's tracer would dequantize the weights for good."""

    proxy_buffer_attributes = True


class Guards(nn.Module):
    """An export's conditions on its arguments as text, since its own function has no name."""

    def __init__(self, module: fx.GraphModule, conditions: list[str]) -> None:
        super().__init__()
        setattr(self, private.KEEP_CALL, True)
        self.conditions = conditions
        self.names = [*inspect.signature(module.forward).parameters]
        self.structure = private.input_structure_of(module)

    def forward(self, *leaves: Any) -> None:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        scope = {**SYMPY_INTERP, "math": math, "inf": math.inf, _LEAVES: leaves}
        scope.update(zip(self.names, self.structure.unflatten(leaves)[0], strict=True))
        for condition in self.conditions:
            if not eval(condition, scope):
                raise AssertionError(f"Guard failed: {condition}")


def guarded(module: fx.GraphModule) -> fx.GraphModule:
    """PyTorch 2.8 checks the arguments of an export in a hook, which quantizing would drop."""
    leaves = module.graph.find_nodes(op="placeholder")
    if leaves and not hasattr(module, private.GUARDS):
        guards = Guards(module, private.conditions_on_leaves(module, _LEAVES))
        module.add_module(private.GUARDS, guards)
        with module.graph.inserting_after(leaves[-1]):
            module.graph.call_module(private.GUARDS, tuple(leaves))
        module.recompile()
    return module


def picklable(module: fx.GraphModule) -> fx.GraphModule:
    private.set_tracer(module.graph, KeepingIntegers)
    guards = getattr(module, private.GUARDS, None)
    if guards is not None and not isinstance(guards, Guards):
        setattr(module, private.GUARDS, Guards(module, private.conditions_of(guards)))
    return module
