"""Every private name of PyTorch and llvmlite that skimconv uses, so a new release touches one file.

A name that is gone cannot break importing skimconv. Where one answer is safe, only slower, it
stands in; otherwise the first use says which name is missing.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

P = ParamSpec("P")
R = TypeVar("R")


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"skimconv needs {self._name}, which PyTorch {torch.__version__} does not have: "
            "upgrade skimconv, or install an earlier PyTorch"
        )

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """A class can be derived from it, but not called."""
        return (type("Missing", (), {"__init__": self}),)


def _find(module: str, name: str, otherwise: object = None) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return _Missing(f"{module}.{name}") if otherwise is None else otherwise


def _member(name: str) -> Callable[[Any], Any]:
    """Reads an attribute that only instances have, so that it cannot be looked up beforehand."""

    def read(owner: object) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError:
            _Missing(f"{type(owner).__name__}.{name}")()

    return read


def _yes(*_: object) -> bool:
    return True


def _any_requires_grad(*arguments: object) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(arguments))


# What watches a call. In doubt it goes through the dispatcher, which is always right.
_Question = Callable[..., bool]
dispatch_modes: Callable[[], int] = _find("torch", "_C._len_torch_dispatch_stack", _yes)
function_modes: Callable[[], int] = _find("torch", "_C._len_torch_function_stack", _yes)
has_function_mode: _Question = _find("torch", "_C._is_torch_function_mode_enabled", _yes)
is_profiling: _Question = _find("torch", "_C._autograd._profiler_enabled", _yes)
any_requires_grad: _Question = _find("torch", "_C._any_requires_grad", _any_requires_grad)
is_zero_tensor: _Question = _find("torch", "Tensor._is_zerotensor", _yes)
is_view: _Question = _find("torch", "Tensor._is_view", _yes)
set_grad_enabled = _find("torch", "_C._set_grad_enabled", torch.set_grad_enabled)
has_storage: _Question = _find("torch", "_C._has_storage")
has_transforms: _Question = _find("torch", "_C._are_functorch_transforms_active")
is_autocasting: _Question = _find("torch", "_C._is_any_autocast_enabled")
without_autocast: Callable[[], Any] = _find("torch", "_C._DisableAutocast")
tracing_state: Callable[[], object] = _find("torch", "_C._get_tracing_state", lambda: None)
select_conv_backend: Callable[..., Any] = _find("torch", "_C._select_conv_backend")
_FAKE = _find("torch", "_C._TorchDispatchModeKey.FAKE")
_dispatch_mode = _FAKE if isinstance(_FAKE, _Missing) else _find("torch", "_C._get_dispatch_mode")
_storage_users = _find("torch", "_C._storage_Use_Count", False)
_frame_hook = _find("torch", "_C._dynamo.eval_frame.get_eval_frame_callback", _yes)
_disable_dynamo = _find("torch._compile", "_disable_dynamo", torch.compiler.disable)

tree_flatten = _find("torch.utils._pytree", "tree_flatten")
tree_unflatten = _find("torch.utils._pytree", "tree_unflatten")
tree_leaves = _find("torch.utils._pytree", "tree_leaves")
tree_map_only = _find("torch.utils._pytree", "tree_map_only")
register_pytree_node = _find("torch.utils._pytree", "register_pytree_node", lambda *_, **__: None)
GetAttrKey = _find("torch.utils._pytree", "GetAttrKey")

# Public, but younger than the oldest PyTorch. That says `is_compiling` in an export too.
is_exporting: Callable[[], bool] = _find("torch.compiler", "is_exporting", is_compiling)
_set_stance = _find("torch.compiler", "set_stance", contextlib.nullcontext)
CUDAGRAPH_UNSAFE = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_BREAKS_HAVE_REASONS = torch.__version__ >= "2.7"  # asking Dynamo would import it

# Of tensors.
version_of: Callable[[Tensor], int] = _member("_version")  # counts the edits in place
uncoalesced_indices: Callable[[Tensor], Tensor] = _find("torch", "Tensor._indices")
no_torch_function = _find("torch", "_C._disabled_torch_function_impl")
_make_wrapper = _find("torch", "Tensor._make_wrapper_subclass")
_forbid_address = _find("torch", "_C._set_throw_on_mutable_data_ptr")
_is_tracked = _find("torch", "_C._functorch.is_gradtrackingtensor")
_unwrapped = _find("torch", "_C._functorch.get_unwrapped")
_without_transforms = _find("torch", "_C._DisableFuncTorch")
gradient_hooks_of = _member("_backward_hooks")
accumulation_hooks_of = _member("_post_accumulate_grad_hooks")

# Of modules: the very dicts, in which an entry may be None or stand twice.
parameters_of = _member("_parameters")
buffers_of = _member("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = _member("_modules")
forward_pre_hooks_of = _member("_forward_pre_hooks")
forward_hooks_of = _member("_forward_hooks")
conversion_of = _member("_apply")  # the method behind `to`, `cuda` and `half`
state_dict_hooks_of = _member("_state_dict_hooks")

# Of particular modules, and of the tools that edit them.
output_padding_rule_of = _member("_output_padding")
pruned_name_of = _member("_tensor_name")
add_parametrized_property = _find("torch.nn.utils.parametrize", "_inject_property")

# Of traced operators.
schema_of = _member("_schema")
unsafe_view = _find("torch", "ops.aten._unsafe_view.default")
assert_tensor_metadata = _find("torch", "ops.aten._assert_tensor_metadata.default")
to_copy = _find("torch", "ops.aten._to_copy.default")
GUARDS = "_guards_fn"  # the submodule of an exported program that checks the inputs
KEEP_CALL = "_is_impure"  # the attribute of a submodule that runs although its result is unused
input_structure_of = _member("_in_spec")  # of such a program

# For recording them. Below autograd a mode sees `conv2d` and its like whole.
below_autograd: Callable[[], Any] = _find("torch", "_C._AutoDispatchBelowAutograd")
without_function_modes: Callable[[], Any] = _find("torch", "_C.DisableTorchFunction")
without_newest_mode = _find("torch.utils._python_dispatch", "_pop_mode_temporarily")
without_dispatch_modes = _find("torch.utils._python_dispatch", "_disable_current_modes")
_active_dispatch_modes = _find(
    "torch.utils._python_dispatch", "_get_current_dispatch_mode_stack", list
)
_has_kernel = _find("torch", "_C._dispatch_has_kernel_for_dispatch_key")
_DispatchKey = _find("torch", "_C.DispatchKey")
CALL_OVERRIDE = "_compiled_call_impl"  # the attribute that a module calls in its own place
own_call_of = _member("_call_impl")  # its hooks and `forward`


class DispatchMode(_find("torch.utils._python_dispatch", "TorchDispatchMode")):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation imports Dynamo, which takes seconds

    def __init__(self) -> None:
        super().__init__()
        kind = type(self)
        if "torch._dynamo" in sys.modules and not hasattr(kind.__torch_dispatch__, "__wrapped__"):
            kind.__torch_dispatch__ = _disable_dynamo(kind.__torch_dispatch__)


class OpenDispatchMode(DispatchMode):
    """Under it `torch.cond` and its like work, and so do compiled functions."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else `torch.cond` fails, which compiles its branches

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Older PyTorch heeds neither flag, and never again compiles what it met under a mode."""
        if not hasattr(DispatchMode, "supports_higher_order_operators"):
            for target in list(_find("torch._ops", "_higher_order_ops", {}).values()):
                if type(self) not in target.python_key_table:
                    target.py_impl(type(self))(functools.partial(_as_operator, target))
        may_compile = hasattr(DispatchMode, "ignore_compile_internals")
        with contextlib.nullcontext() if may_compile else without_compiling(), self:
            yield


def _as_operator(target: Any, mode: DispatchMode, /, *positional: Any, **named: Any) -> Any:
    return mode.__torch_dispatch__(target, (), positional, named)


def flop_formulas_in_use() -> list[dict[object, Any]]:
    """Those of each active `FlopCounterMode`, by operator."""
    counters = (getattr(mode, "counter", None) for mode in _active_dispatch_modes())
    return [each.flop_registry for each in counters if each and hasattr(each, "flop_registry")]


def has_schema(target: object) -> bool:
    """Whether a traced call is of an operator. Told publicly, so that `schema_of` can complain."""
    return hasattr(target, "overloadpacket")


@functools.cache
def has_kernel(target: Any, key: str) -> bool:
    """Whether an operator has one of its own for the dispatch key of this name."""
    try:
        return bool(_has_kernel(target.name(), key))
    except (RuntimeError, TypeError):  # no such key, or an operator of TorchScript's
        return False


def decomposed(target: Any, /, *positional: Any, **named: Any) -> Any:
    """Calls a composite operator so that a mode sees its parts."""
    return _member("_op_dk")(target)(_DispatchKey.CompositeImplicitAutograd, *positional, **named)


@contextlib.contextmanager
def noting_scripts(note: Callable[[], None]) -> Iterator[None]:
    """`note` is called before any TorchScript is, in every thread. No mode sees such a call."""

    def noting(call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*positional: Any, **named: Any) -> Any:
            note()
            return call(*positional, **named)

        return noted

    kinds = (getattr(torch, name, None) for name in ("ScriptFunction", "ScriptMethod"))
    calls = {kind: vars(kind)["__call__"] for kind in kinds if kind is not None}
    for kind in calls:
        kind.__call__ = noting(kind.__call__)
    try:
        yield
    finally:
        for kind, call in calls.items():
            kind.__call__ = call


@contextlib.contextmanager
def claiming_to_export() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling` and `is_exporting` say yes, perhaps in every thread."""
    flags, names = vars(torch.compiler), ("_is_compiling_flag", "_is_exporting_flag")
    before = {name: flags[name] for name in names if name in flags}
    flags.update(dict.fromkeys(before, True))
    keys = [flags[name] for name in ("_IS_COMPILING", "_IS_EXPORTING") if name in flags]
    try:
        with flags["_session_flags"](*keys) if keys else contextlib.nullcontext():
            yield
    finally:
        flags.update(before)


def without_compiling() -> contextlib.AbstractContextManager[object]:
    """Compiled functions run their own code meanwhile, in every thread."""
    is_possible = "torch._dynamo" in sys.modules
    return _set_stance("force_eager") if is_possible else contextlib.nullcontext()


def untransformed_apply(function: Any) -> Any:
    """An `autograd.Function`'s `apply`, without the Python that only looks for transforms."""
    base: Any = torch.autograd.Function
    return super(base, function).apply


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(forward_pre_hooks_of(module) or forward_hooks_of(module))


def call_hooks_of(module: nn.Module) -> Iterator[Any]:
    """All that run around its call or its backward pass, the global ones included."""
    for kind in "forward_pre", "forward", "backward_pre", "backward":
        yield from _member(f"_{kind}_hooks")(module).values()
        yield from _member(f"_global_{kind}_hooks")(nn.modules.module).values()


def set_tracer(graph: torch.fx.Graph, tracer: type[torch.fx.Tracer]) -> None:
    """Loading a pickle traces the code again, which the tracer of an export cannot do."""
    graph._tracer_cls = tracer


def conditions_of(guards: nn.Module) -> list[str]:
    """Those of an export's `GUARDS`, in Python, of which only its messages keep the text."""
    function = inspect.getclosurevars(guards.forward).nonlocals["func"]
    texts = [x for x in function.__code__.co_consts if isinstance(x, str)]
    return [found for text in texts if (found := text.partition("Guard failed: ")[2])]


def conditions_on_leaves(module: Any, leaves: str) -> list[str]:
    """The same for an export from before `GUARDS`, about the flat arguments under that name."""
    import sympy

    conditions, facts, known = [], [], set()
    axes: dict[Any, Any] = {}
    for number, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if not isinstance(example := node.meta.get("val"), Tensor):
            conditions.append(f"{leaves}[{number}] == {example!r}")
            continue
        for axis, size in enumerate(example.shape):
            given = sympy.Symbol(f"{leaves}[{number}].shape[{axis}]", integer=True)
            known.add(given)
            if isinstance(size, torch.SymInt):
                shapes, size = size.node.shape_env, size.node.expr  # noqa: PLW2901
                facts += [shapes.replace(guard.expr) for guard in shapes.guards]
                if size.is_Symbol:
                    axes.setdefault(size, given)
            facts.append(sympy.Eq(given, size))
    written = (fact.xreplace(axes) for fact in dict.fromkeys(facts))
    as_python = _find("torch.utils._sympy.printers", "PythonPrinter")().doprint
    return conditions + [as_python(fact) for fact in written if set() < fact.free_symbols <= known]


def set_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    """Unlike registering them one by one, this sets their order."""
    module._parameters = parameters


def padding_as_built(layer: nn.Module) -> list[int] | None:
    """What a convolution layer of PyTorch's hands to `F.pad`."""
    return getattr(layer, "_reversed_padding_repeated_twice", None)


def metadata_of(state: object) -> Any:
    """What a `state_dict` notes of each module, by its path. A plain dict has None."""
    return getattr(state, "_metadata", None)


def copy_metadata(source: object, state: Any) -> None:
    state._metadata = metadata_of(source)


def convolutions_may_use_tf32() -> bool:
    """On a GPU. From PyTorch 2.9 on, reading the old switch can raise once the new one is set."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)


forget_cublas_workspaces = _find("torch", "_C._cuda_clearCublasWorkspaces", lambda: None)
keep_gpu_busy: Callable[[int], None] = _find("torch", "cuda._sleep", lambda cycles: None)


def gpu_products_may_use_tf32() -> bool:
    products: Any = torch.backends.cuda.matmul
    is_new = hasattr(torch.backends.cudnn, "conv")
    return bool(products.fp32_precision == "tf32" if is_new else products.allow_tf32)


def cpu_products_may_round() -> bool:
    """Whether a float32 matrix product may shorten its factors. It too has two switches."""
    if products := getattr(torch.backends.mkldnn, "matmul", None):
        return products.fp32_precision not in ("none", "ieee")
    return torch.get_float32_matmul_precision() != "highest"


def has_dual_level() -> bool:
    """Whether forward-mode derivatives are being taken."""
    try:
        return bool(torch.autograd.forward_ad._current_level >= 0)
    except AttributeError:
        _Missing("torch.autograd.forward_ad._current_level")()


def break_graph(reason: str) -> None:
    """Only while Dynamo traces."""
    if _BREAKS_HAVE_REASONS:
        torch._dynamo.graph_break(msg=reason)
    else:
        torch._dynamo.graph_break()


def assume(condition: bool) -> None:
    """A trace takes it as true, and checks it when it runs."""
    torch._check(condition)


def unknown_size() -> Any:
    """In a fake kernel. Unlike `new_dynamic_size`, it works in a plain `torch.compile` too."""
    allocate = _find("torch._library.fake_impl", "allocate_size")
    return allocate(_member("_shape_env")(torch.library.get_ctx()))


def is_faking() -> bool:
    """Whether new tensors have no values."""
    return _dispatch_mode(_FAKE) is not None


def storage_users(storage: torch.UntypedStorage) -> int | None:
    """How many hold it in C++; None if PyTorch does not tell."""
    address = getattr(storage, "_cdata", None)
    return _storage_users(address) if _storage_users and address else None


def listed(x: Tensor) -> Any:
    """`tolist`, which older PyTorch refuses inside `torch.func.grad` and its like."""
    if not has_transforms():
        return x.tolist()
    while _is_tracked(x):
        x = _unwrapped(x)
    with _without_transforms():
        return x.tolist()


def tensor_without_memory(kind: type[Tensor], shape: Sequence[int], **options: Any) -> Any:
    """Of a subclass. C++ that asks for its address gets a `RuntimeError`."""
    tensor = _make_wrapper(kind, shape, **options)
    _forbid_address(tensor)
    return tensor


def llvmlite_locks() -> list[Any]:
    """The lock around its calls into LLVM, if it still has one."""
    name = "llvmlite.binding"
    lock = name in sys.modules and _find(name, "ffi.lib._lock._lock", False)  # it may not load
    return [lock] if lock else []


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler, which takes a second."""
    disabled: Callable[P, R] = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        # Dynamo would compile this frame, for each function, if it named the module `torch`.
        is_watched = "torch._dynamo" in sys.modules and (
            is_compiling() or _frame_hook() is not None
        )
        return (disabled if is_watched else function)(*arguments, **named)

    return call
