"""Finds the layers whose weight a hook or a parent needs as a parameter, not just to read.

A pruned layer's `weight` is a fresh tensor, so edits to it are lost and it has no `grad`; and the
layer has another class. With no input to run the model on, this reads the code that a call may
reach. That finds the usual spellings, not all: docs/convert.md lists what escapes it.
"""

import ast
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from torch import nn

from skimconv.core import private
from skimconv.nn import pruning
from skimconv.nn.inspection import contents, held_by

_LISTINGS = {"parameters", "named_parameters"}  # these reach a pruned layer's values
_WEIGHTS = {"weight", "_parameters", "state_dict", *_LISTINGS}
_FREEZES = {"requires_grad", "requires_grad_"}
_GONE = {"weight_orig", "weight_mask", "parametrizations", "_conv_forward", "_output_padding"}
_REWRITES = {"reset_parameters", "load_state_dict"}
_CLASSES = {"Linear", *(f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3))}
_CLASSES |= {"_ConvNd", "_ConvTransposeNd"}
_BY_NAME = {"getattr", "setattr"}
_FACTS = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "item", "is_cuda"}
_OF_A_PARAMETER = {"grad", "is_leaf", "register_hook", "register_post_accumulate_grad_hook"}
_ENTRIES = {"forward", "__call__", "train"}
_LIBRARIES = {"torch", "skimconv", "numpy", *sys.stdlib_module_names}

_Path: TypeAlias = tuple[str, ...]  # from a module down to a part of it


def needed_dense(model: nn.Module) -> set[nn.Module]:
    """Includes modules that are no layers."""
    modules, reader = list(model.modules()), _Reader()
    kinds, called = {type(module) for module in modules}, set[str]()
    while called != reader.called:  # a parent may call any method of its children
        called = set(reader.called)
        needs = {kind: reader.needs(_methods(kind, called), kind) for kind in kinds}
    found: set[nn.Module] = set()
    for name, module in model.named_modules():
        for path in needs[type(module)]:
            found.update(_descend(module, path).modules())
        for hook in _hooks(module, called):
            if reader.needs([hook], type(getattr(hook, "__self__", hook)), is_hook=True):
                held = {each for each in held_by((module, hook)) if isinstance(each, nn.Module)}
                found |= held
                if not held.issubset(modules):
                    warnings.warn(
                        f'a hook of layer "{name}" may edit a weight of a module that it closes '
                        "over, which is not the copy's: let it use its module argument",
                        stacklevel=2,
                    )
    return found


def _hooks(module: nn.Module, called: set[str]) -> Iterator[Any]:
    """With what is set on the instance and called: some libraries attach theirs as `forward`."""
    yield from (each for name, each in vars(module).items() if name in called and callable(each))
    yield from (hook for hook in private.call_hooks_of(module) if not pruning.only_multiplies(hook))


def _descend(module: nn.Module, path: _Path) -> nn.Module:
    child = private.children_of(module).get(path[0]) if path else None
    return module if child is None else _descend(child, path[1:])


def _methods(kind: type, names: Iterable[str]) -> list[Any]:
    return [vars(owner)[name] for owner in kind.__mro__ for name in vars(owner).keys() & names]


def _names(code: CodeType) -> set[str]:
    nested = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested, {"weight"}.intersection(code.co_consts))


def _layer_classes(function: FunctionType) -> set[str]:
    """Its names for them, which include a global such as `KINDS = nn.Conv2d, nn.Linear`."""
    names = _names(function.__code__)
    found = names & _CLASSES
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        kinds = value if isinstance(value, (tuple, list, set)) else [value]
        if any(isinstance(kind, type) and kind.__name__ in _CLASSES for kind in kinds):
            found.add(name)
    return found


def _may_do_more_than_read(code: CodeType) -> bool:
    """To anything at all: without the source, a weight cannot be followed."""
    telling = {"data", "setattr", *_OF_A_PARAMETER, *_GONE, *_REWRITES, *_FREEZES}
    for step in dis.get_instructions(code):
        if (
            step.opname.startswith(("STORE_SUBSCR", "STORE_SLICE", "INPLACE_"))
            or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
            or (step.opname == "STORE_ATTR" and step.argval == "weight")
        ):
            return True
    keywords = (name for each in code.co_consts if isinstance(each, tuple) for name in each)
    return (
        any(name in telling or _is_in_place(name) for name in code.co_names)
        or not {"out", "inplace"}.isdisjoint(keywords)
        or any(_may_do_more_than_read(c) for c in code.co_consts if isinstance(c, CodeType))
    )


def _is_foreign(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES


class _Reader:
    """Parses a file once, and only for a function that names a weight."""

    def __init__(self) -> None:
        self.called = set(_ENTRIES)
        self._common = set(dir(nn.Module)) - _ENTRIES
        self._files: dict[str, list[ast.AST]] = {}

    def needs(self, entries: list[Any], kind: type, is_hook: bool = False) -> set[_Path]:
        """Where `entries`, with `kind` as the class of `self`, need a weight as a parameter."""
        functions = self._reached(entries, kind)
        helpers = {function.__name__ for function in functions} - _ENTRIES
        telling = _WEIGHTS | _GONE | _REWRITES | (_BY_NAME if is_hook else set())
        found: set[_Path] = set()
        for function in functions:
            classes = _layer_classes(function)
            if classes or _names(function.__code__) & telling:
                definitions = self._definitions(function)
                codes = (each.__code__ for each in functions)
                if not definitions and (classes or any(map(_may_do_more_than_read, codes))):
                    found.add(())
                for definition in definitions:
                    found.update(_Uses(definition, helpers, classes, is_hook).needs())
        return found

    def _reached(self, pending: list[Any], kind: type) -> set[FunctionType]:
        seen: set[FunctionType] = set()
        while pending:
            each = pending.pop()
            if isinstance(each, (MethodType, staticmethod, classmethod)):
                pending.append(each.__func__)
            elif isinstance(each, functools.partial):
                pending += each.func, *each.args, *each.keywords.values()
            elif isinstance(each, property):
                pending.append(each.fget)
            elif not isinstance(each, FunctionType):
                if callable(each) and not isinstance(each, type):
                    pending += (m for m in _methods(type(each), _ENTRIES) if inspect.isfunction(m))
            elif each not in seen:
                seen.add(each)
                pending += self._referred_to(each, kind)
        return set(filter(_is_foreign, seen))

    def _referred_to(self, function: FunctionType, kind: type) -> list[Any]:
        """A library's function counts only as a decorator."""
        found = [*(function.__defaults__ or ())]
        found += (value for cell in function.__closure__ or () for value in contents(cell))
        if _is_foreign(function):
            names = _names(function.__code__) - self._common
            self.called |= names
            found += (function.__globals__.get(name) for name in names)
            spaces = [vars(each) for each in found if isinstance(each, ModuleType)]
            found += (space.get(name) for space in spaces for name in names - _ENTRIES)
            found += _methods(kind, names)
        return [each for each in found if not isinstance(each, nn.Module)]

    def _definitions(self, function: FunctionType) -> list[ast.AST]:
        """Several if they start on one line, and none if there is no source."""
        file, line = function.__code__.co_filename, function.__code__.co_firstlineno
        if file not in self._files:
            try:
                tree = ast.parse("".join(linecache.getlines(file, function.__globals__)))
            except SyntaxError:
                return []
            kinds = ast.FunctionDef, ast.Lambda
            self._files[file] = [node for node in ast.walk(tree) if isinstance(node, kinds)]
        return [node for node in self._files[file] if _first_line(node) == line]


def _first_line(definition: Any) -> int:
    return int(
        min(node.lineno for node in [definition, *getattr(definition, "decorator_list", [])])
    )


class _Uses:
    """Follows each weight in one function, through views and local names, to what is done to it."""

    def __init__(
        self, definition: ast.AST, helpers: set[str], classes: set[str], is_hook: bool
    ) -> None:
        self.nodes, self.helpers, self.is_hook = list(ast.walk(definition)), helpers, is_hook
        self.classes, self.harmless = classes, _FACTS
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def needs(self) -> Iterator[_Path]:
        for node in self.nodes:
            if subject := self._tested_for_class(node):
                yield _path(subject)
            if isinstance(node, ast.Attribute):
                owner, name, is_set = node.value, node.attr, False
            elif isinstance(node, ast.Call) and len(node.args) > 1:
                owner, name = node.args[0], self._name_argument(node)
                is_set = _name(node.func) not in ("getattr", "hasattr")
            else:
                continue
            self.harmless = _FACTS | _FREEZES if name in _LISTINGS else _FACTS
            if name in _GONE | _REWRITES or (
                name in _WEIGHTS and (is_set or self._is_needed(node, set()))
            ):
                yield _path(owner)

    def _tested_for_class(self, node: ast.AST) -> ast.AST | None:
        """The `layer` of `isinstance(layer, nn.Conv2d)`, `type(layer) is nn.Linear` or the like."""
        match node:
            case ast.Call(ast.Name("isinstance"), [subject, *_]) | ast.Match(subject):
                test: ast.AST = node
            case ast.Call(ast.Name("type"), [subject]) | ast.Attribute(subject, "__class__"):
                test = self.parents[node]
            case _:
                return None
        return None if self.classes.isdisjoint(map(_name, ast.walk(test))) else subject

    def _name_argument(self, call: ast.Call) -> Any:
        """As in `setattr(layer, "weight", w)`. A hook that computes a name may mean the weight."""
        if isinstance(call.args[1], ast.Constant):
            return call.args[1].value
        return "weight" if self.is_hook and _name(call.func) in _BY_NAME else None

    def _is_needed(self, node: ast.AST, followed: set[str]) -> bool:
        """`node` may be a weight, a view of one, or a collection of them."""
        parent = self.parents[node]
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            return True
        if isinstance(parent, ast.Attribute):
            if parent.attr in self.harmless:
                return False
            is_edit = parent.attr in _OF_A_PARAMETER or _is_in_place(parent.attr)
            return is_edit or self._is_needed(parent, followed)
        if isinstance(parent, ast.keyword):
            if parent.arg == "out":
                return True
            parent = self.parents[parent]
        if isinstance(parent, ast.Call) and node is not parent.func:
            name = _name(parent.func)
            if _is_in_place(name) or name in self.helpers:
                return True
            if any(keyword.arg == "inplace" for keyword in parent.keywords):
                return True
            # A built-in such as `zip` or `next` hands it on.
            return isinstance(parent.func, ast.Name) and self._is_needed(parent, followed)
        if isinstance(parent, (ast.BinOp, ast.UnaryOp, ast.Compare, ast.AugAssign)):
            return False
        targets = getattr(parent, "targets", None) or [getattr(parent, "target", None)]
        if targets != [None]:
            return any(self._is_needed_as(target, followed) for target in targets)
        return isinstance(parent, ast.expr) and self._is_needed(parent, followed)

    def _is_needed_as(self, target: Any, followed: set[str]) -> bool:
        stores = [each for each in ast.walk(target) if isinstance(each, ast.Name)]
        names = {each.id for each in stores if isinstance(each.ctx, ast.Store)} - followed
        followed |= names
        return any(
            self._is_needed(each, followed)
            for each in self.nodes
            if isinstance(each, ast.Name) and each.id in names
            if isinstance(each.ctx, ast.Load) or isinstance(self.parents[each], ast.AugAssign)
        )


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _path(node: ast.AST) -> _Path:
    """`self.a[0].b` gives its names. What cannot be told is "", which no child is called."""
    if isinstance(node, ast.Attribute):
        return (*_path(node.value), node.attr)
    if isinstance(node, ast.Subscript):
        return (*_path(node.value), str(getattr(node.slice, "value", "")))
    return () if _name(node) == "self" else ("",)
