"""Watches a model compute on real tensors, and stops it where a graph could not do the same."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from skimconv.compiler.capture import CaptureError, ReadsDataError, SparseLayerError, operators
from skimconv.compiler.capture.aliasing import (
    Memory,
    Place,
    PureGraph,
    Step,
    aten,
    has_plain_memory,
    leaves,
    mapped,
    varies,
)
from skimconv.compiler.capture.decomposed import as_ours
from skimconv.compiler.capture.generality import VIEWS, is_blind_call, is_blind_operator
from skimconv.compiler.capture.operators import name_of, tensors_in
from skimconv.compiler.capture.sketching import sketch
from skimconv.core import private
from skimconv.select import CURRENT

# These take only a shape, a dtype or a device from one operand, and so do not depend on its values.
_AS_ANOTHER = {aten.type_as.default, aten.to.other}
_AS_ANOTHER |= {aten.expand_as.default, aten.view_as.default, aten.reshape_as.default}
_FILLS = {"empty_like": 0, "zeros_like": 0, "ones_like": 1, "full_like": None, "new_full": None}
_FILLS |= {"new_empty": 0, "new_empty_strided": 0, "new_zeros": 0, "new_ones": 1}

# Ways to a tensor's values that pass no operator, or not always.
_EXPOSING = {"numpy", "__array__", "__dlpack__"}
_READING = {*_EXPOSING, "tolist", "item", "__float__", "__int__", "__index__", "__complex__"}
_READING |= {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "__reduce_ex__"}
_READING |= {"__repr__", "__format__", "apply_", "map_", "map2_"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_DATA: Any = Tensor.data
_NEEDS_CASTS = object()  # in place of a result: without autocast, its operands' dtypes differ

_LOCK = threading.RLock()  # PyTorch keeps some of what a mode sets for the whole process
_active: dict[int, "Recorder"] = {}  # by thread


def refuse_if_recording(what: str) -> None:
    """For code that a trace cannot stand for."""
    if _active and (recorder := _active.get(threading.get_ident())):
        with recorder.refusals():
            raise CaptureError(what)


class Recorder(private.DispatchMode):
    def __init__(self, may_sketch: bool) -> None:
        super().__init__()
        self._may_sketch, self._has_sketched_weights = may_sketch, False
        self._has_drawn = False
        self.is_general = True  # whether all that it has seen would be the same at other sizes
        self.open_calls = 0  # from Python; an extension in C++ may have read sizes unseen
        self._viewed: set[Memory] = set()  # what a write there reaches may depend on sizes
        self.layers = [""]  # the paths of the modules that are being called
        self.pure = PureGraph(lambda: self.layers[-1])
        self._refusal: tuple[type[CaptureError], str] | None = None
        self._failed = ""  # an operator that raised, perhaps because of the data
        self._dtypes: dict[tuple[Any, ...], torch.dtype] = {}

    @contextlib.contextmanager
    def recording(self, inputs: Sequence[Tensor], claims_to_export: bool) -> Iterator[None]:
        """It uses up none of the caller's random numbers."""
        for x in inputs:
            self.pure.add_input(x)
        gpus = {torch.cuda.default_generators[x.device.index] for x in inputs if x.is_cuda}
        states = {each: each.get_state() for each in (torch.default_generator, *gpus)}
        claim = private.claiming_to_export if claims_to_export else contextlib.nullcontext
        was_caching = torch.is_autocast_cache_enabled()
        with (
            _LOCK,
            private.without_compiling(),
            private.noting_scripts(lambda: setattr(self, "is_general", False)),
            claim(),
            private.below_autograd(),
            _Escapes(self),
            self,
        ):
            torch.set_autocast_cache_enabled(False)  # a cached cast would hide its weight
            _active[threading.get_ident()] = self
            try:
                yield
            finally:
                del _active[threading.get_ident()]
                torch.set_autocast_cache_enabled(was_caching)
                for generator in states if self._has_drawn else ():  # another thread may have
                    generator.set_state(states[generator])
                if self._refusal is not None:  # which the model may have caught
                    raise self._refusal[0](self._refusal[1])
        if self._failed:
            raise CaptureError(f"it catches an error of {self._failed}")

    @contextlib.contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            with private.without_function_modes():
                yield
        except CaptureError as error:
            where = f", in {self.layers[-1]}" if self.layers[-1] else ""
            self._refusal = self._refusal or (type(error), f"{error}{where}")
            raise

    def is_unknown(self, x: Tensor) -> bool:
        """Whether its values may be other ones when the graph runs."""
        return self._has_sketched_weights or self.pure.varies(x)

    def check_may_move(self, x: Tensor) -> None:
        """Before its shape or its memory changes."""
        view = self.pure.view(x)
        if view.memory.owner and view.step is None:
            raise CaptureError(f"it changes {view.memory.owner}")

    def __torch_dispatch__(
        self, target: Any, types: Any, positional: Sequence[Any] = (), named: Any = None
    ) -> Any:
        with self.refusals():
            return self._record(target, tuple(positional), named or {})

    def _record(self, target: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if (result := as_ours(target, positional, named, self._record)) is not None:
            return result
        name = name_of(target)
        if target.namespace == "skimconv" and name.startswith("sparse_"):
            raise SparseLayerError("it has layers on sparse input")
        self._has_drawn |= torch.Tag.nondeterministic_seeded in target.tags
        if self.is_general and any(map(self.pure.varies, tensors_in(positional, named))):
            self.is_general = self.open_calls > 0 and is_blind_operator(name)
        if name == "lift_fresh":
            self.pure.add_literal(positional[0])
            return positional[0]
        if target in _AS_ANOTHER:
            return self._in_parts(target, positional, named)
        if name.endswith("dropout_") and not all(positional[1:3]):
            return positional[0]
        if any(isinstance(each, torch.Generator) for each in (*positional, *named.values())):
            raise CaptureError("it draws from a generator of its own")
        if written := operators.written_by(target, positional, named):
            return self._write(target, positional, named, written)
        step = self._step(target, positional, named)
        result, reached = self._run(target, positional, named, may_need_casts=True)
        if result is _NEEDS_CASTS:
            return self._in_parts(target, positional, named)
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        if not (tensors := tensors_in(result)):
            return result
        if _is_cast_inside(target, reached, tensors[0].device):
            return self._in_parts(target, positional, named)
        if not all(x is None or (isinstance(x, Tensor) and has_plain_memory(x)) for x in results):
            if any(varies(self.pure.read(view)) for view in step.views):
                raise CaptureError(f"{name} gives other things than dense tensors")
            return result
        places = [None if x is None else Place.of(x) for x in results]
        if name in _FILLS:
            fill = positional[-1] if _FILLS[name] is None else _FILLS[name]
            kind = {"dtype": result.dtype, "device": result.device}
            step = Step(aten.full.default, (list(result.shape), fill), kind, None)
        step = step._replace(results=places[0] if isinstance(result, Tensor) else places)
        nodes = len(self.pure.graph.nodes)
        self.pure.add_results(step, results)
        if name in VIEWS and self.pure.varies(result) and nodes == len(self.pure.graph.nodes):
            # It equals an earlier view, which at another size it need not.
            self.is_general &= name == "flatten" and result.ndim == positional[0].ndim
        if name in VIEWS:
            self._viewed |= {self.pure.view(x).memory for x in (positional[0], result)}
        return result

    def _step(self, target: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Step:
        if target.namespace == "skimconv":  # the backend is that of each later call
            given = operators.by_name(target, positional, {})
            positional = tuple(CURRENT if key == "backend" else given[key] for key in given)
        viewed = mapped(
            (positional, named), lambda a: self.pure.view(a) if isinstance(a, Tensor) else a
        )
        return Step(target, viewed[0], viewed[1], None)

    def _run(
        self,
        target: Any,
        positional: tuple[Any, ...],
        named: dict[str, Any],
        may_need_casts: bool = False,
    ) -> tuple[Any, set[Any]]:
        """The result, and the operators that it took."""
        if self._may_sketch and (result := self._sketched(target, positional)) is not None:
            return result, set()
        varying = [*filter(self.is_unknown, tensors_in(positional, named))]
        inspector = operators.Inspector(varying)
        try:
            return inspector.run(target, positional, named), inspector.reached
        except Exception:
            devices = {x.device for x in tensors_in(positional, named) if may_need_casts}
            if any(_is_cast_inside(target, inspector.reached, each) for each in devices):
                return _NEEDS_CASTS, inspector.reached
            self._failed = name_of(target) if varying else self._failed
            raise

    def _sketched(self, target: Any, positional: tuple[Any, ...]) -> Tensor | None:
        if target.namespace not in ("aten", "skimconv"):
            raise CaptureError(f"{name_of(target)} may not be safe on made-up values")
        if not (positional and isinstance(positional[0], Tensor)):
            return None
        result = sketch(target, positional, is_varying := self.pure.varies(positional[0]))
        self._has_sketched_weights |= result is not None and not is_varying
        return result

    def _in_parts(self, target: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        with enable_reentrant_dispatch(), self:
            return private.decomposed(target, *positional, **named)

    def _write(
        self, target: Any, positional: tuple[Any, ...], named: dict[str, Any], written: list[Tensor]
    ) -> Any:
        """It is refused before it happens, since the model's tensors are the wrapper's own."""
        x, name, views = written[0], name_of(target), [*map(self.pure.view, written)]
        moves, pure_form = torch.Tag.inplace_view in target.tags, operators.pure_form(target)
        self.is_general &= views[0].memory not in self._viewed
        if moves:
            self.check_may_move(x)
        elif owners := [view.memory.owner for view in views if view.memory.owner]:
            raise CaptureError(f"it changes {owners[0]}")
        if pure_form is None or len(written) > 1 or name.startswith(("set_", "resize_")):
            raise CaptureError(f"it writes in place with {name}")
        operands = {key: each for key, each in named.items() if each is not x or key != "out"}
        step = self._step(pure_form, positional, operands)
        dtype = x.dtype if moves else self._dtype(pure_form, positional, operands) or x.dtype
        result, _ = self._run(target, positional, named)
        place = Place.of(x)
        step = step._replace(results=place._replace(dtype=dtype))
        if moves:
            self.pure.add_results(step, [x])
            return result
        value = self.pure.read(step.positional[1]) if name == "copy_" else self.pure.emit(step)
        example = value.meta["val"]
        if (example.dtype, example.device) != (x.dtype, x.device):
            cast = place._replace(shape=tuple(example.shape), strides=value.meta["strides"])
            value = self.pure.call(private.to_copy, cast, value, dtype=x.dtype, device=x.device)
        if example.shape != x.shape:
            value = self.pure.call(aten.expand.default, place, value, list(x.shape))
        if place == views[0].place:
            self.pure.write(views[0], value)
        elif len(views[0].memory.views) == 1:  # `out` has been resized
            self.pure.add_results(Step(aten.alias.default, (value,), {}, place), [x])
        else:
            raise CaptureError(f"it resizes a view with {name}")
        return result

    def _dtype(
        self, target: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> torch.dtype | None:
        """That of a pure form's result. In place the dtype stays: `gt_` leaves floats."""
        if target is aten.copy.default or torch.Tag.nondeterministic_seeded in target.tags:
            return None
        kinds = [
            (a.dtype, a.ndim == 0)
            if isinstance(a, Tensor)
            else a
            if type(a) is torch.dtype
            else type(a)
            for a in leaves(positional, named)
        ]
        if (key := (target, *kinds)) not in self._dtypes:
            self._dtypes[key] = target(*positional, **named).dtype
        return self._dtypes[key]


def _is_cast_inside(target: Any, reached: set[Any], device: torch.device) -> bool:
    """As `einsum` is, which autocast passes by, though not the products that it is made of."""
    cast = [each for each in reached if operators.is_cast_by_autocast(each, device)]
    if not cast or target in cast:
        return False
    with enable_reentrant_dispatch():  # shows what the model has switched on
        return torch.is_autocast_enabled(device.type)


class _Escapes(TorchFunctionMode):
    """Sees what never reaches an operator. Attention layers also forgo their shortcuts for it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        name, recorder = getattr(function, "__name__", ""), self._recorder
        if recorder.is_general and not is_blind_call(function, arguments, named or {}):
            with recorder.refusals():
                given = tensors_in(arguments, named)
                recorder.is_general = not any(map(recorder.pure.varies, given))
        if function == _DATA.__get__:
            return arguments[0].detach()
        if function == _DATA.__set__:
            with recorder.refusals():
                recorder.check_may_move(arguments[0])
        if read := _read_by(name, arguments, named or {}):
            with recorder.refusals():
                if any(map(recorder.is_unknown, read)):
                    raise ReadsDataError(f"a branch or a number depends on the data, at {name}")
            if name in _EXPOSING:  # nothing may write to the wrapper's own tensors
                arguments = arguments[0].clone(), *arguments[1:]
        recorder.open_calls += 1
        try:
            return function(*arguments, **named or {})
        finally:
            recorder.open_calls -= 1


def _read_by(name: str, arguments: Sequence[Any], named: dict[str, Any]) -> list[Tensor]:
    """PyTorch reads a list of tensors number by number, where it makes one tensor of them."""
    if name in _READING:
        return tensors_in(arguments)
    if name in ("__getitem__", "__setitem__"):
        listed = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
    else:
        listed = (*arguments, *named.values()) if name in _FROM_LISTS else ()
    return tensors_in(*[each for each in listed if isinstance(each, (list, tuple))])
