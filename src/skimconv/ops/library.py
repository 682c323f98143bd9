"""Registers operators with PyTorch, and skips its dispatcher when nothing needs it."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.failure import KernelError
from skimconv.core.layout import is_channels_last, strides_of
from skimconv.select import fall_back

P = ParamSpec("P")
R = TypeVar("R")

_library = torch.library.Library("skimconv", "DEF")
_flop_formulas: dict[object, Callable[..., int]] = {}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A first call keeps tables on the device, which Inductor forbids in its CUDA graphs' memory, and
# the "torch" backend waits to count a mask.
_TAGS = torch.Tag.pt2_compliant_tag, *private.CUDAGRAPH_UNSAFE


class Operator(Generic[P, R]):
    """`torch.ops.skimconv.<name>`, implemented by `run` on every device.

    The dispatcher and its Python autograd layer cost as much as a small convolution, so a call
    that nothing traces or transforms goes straight to `run`, or to an `autograd.Function` over it.
    It returns a tensor, a tuple of tensors and `None`s, or nothing. `Tensor[]` cannot be batched.
    If it asks a selector for plans, its last argument is the backend.
    """

    def __init__(self, schema: str, run: Callable[P, R], fake: Callable[..., R]) -> None:
        name = _library.define(schema, tags=_TAGS)
        self._implementation = run
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        self._overload = getattr(torch.ops.skimconv, name).default
        self._name = name
        # Only the arguments before this one can be tensors.
        self._tensors = schema[: schema.rindex("Tensor", 0, schema.index(" -> "))].count(",") + 1
        self._record: Callable[..., R] = self._overload
        torch.library.register_fake(self._overload, fake, lib=_library)

    def _run(self, *arguments: P.args, **named: P.kwargs) -> R:
        output: Any
        try:
            if not private.is_autocasting():
                output = self._implementation(*arguments, **named)
            else:
                with private.without_autocast():  # the public function has cast the operands
                    output = self._implementation(*arguments, **named)
        except KernelError as error:
            fall_back(error, str(arguments[-1]))
            with private.without_autocast():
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
        self._record = private.untransformed_apply(function)

    def count_flops(self, formula: Callable[..., int]) -> None:
        """For `FlopCounterMode`, from the operator's arguments and `out_val`."""
        _flop_formulas[self._overload.overloadpacket] = formula

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> R:
        tensors = arguments[: self._tensors]
        result: R
        if torch.compiler.is_compiling():
            result = self._overload(*arguments, **named)
            return result
        if needs_dispatcher(tensors):
            # Registering the formulas beforehand would import Triton, which takes too long.
            for formulas in private.flop_formulas_in_use():
                formulas.update(_flop_formulas | formulas)
            result = self._overload(*arguments, **named)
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
    return not is_unwatched([each for each in arguments if isinstance(each, Tensor)])


def is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether all are None or ordinary tensors, and nothing traces or transforms calls."""
    if private.has_function_mode():  # first, since it would see the questions below
        return False
    for each in tensors:
        if each is not None and (
            type(each) not in _PLAIN_TYPES
            or each.is_meta
            or each.is_nested
            or each.is_neg()
            or private.is_zero_tensor(each)  # a gradient of zeros that has no memory
            or not private.has_storage(each)
        ):
            return False
    return not (
        private.dispatch_modes()
        or private.has_transforms()
        or private.is_profiling()
        or private.tracing_state()
    )


def is_plain_call(tensors: Sequence[Any]) -> bool:
    """Nor is anything cast or differentiated."""
    return (
        not torch.compiler.is_compiling()
        and not (torch.is_grad_enabled() and private.any_requires_grad(*tensors))
        and is_unwatched(tensors)
        and not (private.is_autocasting() or private.has_dual_level())
    )


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_meta
    if eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_not_traced() -> None:
    """A trace would keep the example's output size, and be silently wrong for other inputs."""
    if private.tracing_state() is not None:
        raise RuntimeError(
            "skimconv does not support torch.jit.trace: use torch.export or torch.compile"
        )


def check_no_gradient(**tensors: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(
                    f"{name} requires grad, but a call with out= records no gradient: "
                    "call it under torch.no_grad(), or leave out= away"
                )
