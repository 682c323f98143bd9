"""Registers operators with PyTorch, and skips its dispatcher when nothing needs it."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from skimconv.backends import check_backend, current_backend, triton
from skimconv.core import private
from skimconv.core.layout import is_channels_last, strides_of
from skimconv.ops.modes import check_not_traced

P = ParamSpec("P")
R = TypeVar("R")

# As an operator's `backend`: whichever is current when a captured graph runs.
CURRENT = "current"

_library = torch.library.Library("skimconv", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A first call keeps tables on the device, which Inductor forbids in its CUDA graphs' memory, and
# the "torch" backend waits to count a mask.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe


class Operator(Generic[P, R]):
    """`torch.ops.skimconv.<name>`, implemented by `run` on every device.

    The dispatcher and its Python autograd layer cost as much as a small convolution, so a call
    that nothing traces or transforms goes straight to `run`, or to an `autograd.Function` over it.
    It returns a tensor, a tuple of tensors and `None`s, or nothing. `Tensor[]` cannot be batched.
    """

    def __init__(self, schema: str, run: Callable[P, R], fake: Callable[..., R]) -> None:
        name = _library.define(schema, tags=_TAGS)
        self._implementation = run
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        self._overload = getattr(torch.ops.skimconv, name).default
        self._name = name
        # Only the arguments before this one can be tensors.
        kinds = [str(argument.type) for argument in self._overload._schema.arguments]
        self._tensors = max(at for at, kind in enumerate(kinds, 1) if "Tensor" in kind)
        self._record: Callable[..., R] = self._overload
        torch.library.register_fake(self._overload, fake, lib=_library)

    def _run(self, *arguments: P.args, **named: P.kwargs) -> R:
        output: Any
        if not private.is_autocasting():
            output = self._implementation(*arguments, **named)
        else:
            with private.without_autocast():  # the public function has already cast the operands
                output = self._implementation(*arguments, **named)
        if type(output) is tuple:
            output = tuple([y if y is None else standalone(y, arguments) for y in output])
        elif isinstance(output, Tensor) and private.is_view(output):
            output = standalone(output, arguments)
        result: R = output
        return result

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        torch.library.register_autograd(self._overload, backward, setup_context=save, lib=_library)

        def forward(ctx: Any, *arguments: Any) -> R:
            output = self._run(*arguments)  # type: ignore[call-arg]
            save(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"skimconv_{self._name}_", (torch.autograd.Function,), methods)
        self._record = function.apply

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> R:
        tensors = arguments[: self._tensors]
        if torch.compiler.is_compiling() or needs_dispatcher(tensors):
            result: R = self._overload(*arguments, **named)
            return result
        if torch.is_grad_enabled() and private.any_requires_grad(*tensors):
            return self._record(*arguments, **named)
        return self._run(*arguments, **named)


def standalone(output: Tensor, arguments: Sequence[object]) -> Tensor:
    """`output`, no longer a view: autograd would not let one be changed in place."""
    if not private.is_view(output):
        return output
    storage = output.untyped_storage()
    is_input = any(isinstance(a, Tensor) and a.untyped_storage() is storage for a in arguments)
    return output.clone() if is_input or output.storage_offset() else output.detach()


def fake_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    """An uninitialised result in the layout of `x`."""
    return x.new_empty_strided(shape, strides_of(shape, is_channels_last(x)))


def needs_dispatcher(arguments: tuple[object, ...]) -> bool:
    if private.tracing_state() is not None:
        check_not_traced()
    for each in arguments:
        if isinstance(each, Tensor) and (
            type(each) not in _PLAIN_TYPES
            or each.is_meta
            or each.is_neg()
            or private.is_zero_tensor(each)  # a gradient of zeros that has no memory
            or not private.has_storage(each)
        ):
            return True
    return (
        private.dispatch_modes() > 0
        or private.has_function_mode()
        or private.has_transforms()
        or private.is_profiling()
    )


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode differentiation, which only plain PyTorch supports."""
    if not (private.has_transforms() or private.has_dual_level()):
        return False
    if not torch.compiler.is_compiling() and (name := current_backend()) in ("llvm", "triton"):
        raise ValueError(
            f'backend is "{name}", but torch.func and forward-mode derivatives need "auto" or '
            '"torch"'
        )
    return True


def backend_argument() -> str:
    return CURRENT if torch.compiler.is_compiling() else current_backend()


def resolve_backend(name: str, x: Tensor) -> str:
    """The backend that an operator's argument means for `x`.

    "auto" stays so on the CPU, and becomes "timed" on a GPU that Triton supports, else "torch".
    """
    name = current_backend() if name == CURRENT else name
    check_backend(name)
    if name == "auto":
        return _automatic(x)
    if name == "llvm" and not x.is_cpu:
        raise ValueError(f'x is on {x.device}, but the "llvm" backend runs on the CPU only')
    if name == "triton" and (reason := triton.obstacle(x.device)):
        raise ValueError(f'x is on {x.device}, where the "triton" backend cannot run: {reason}')
    return name


def _automatic(x: Tensor) -> str:
    if x.is_cpu:
        return "auto"
    return "torch" if triton.obstacle(x.device) else "timed"
