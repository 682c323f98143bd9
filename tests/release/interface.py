"""The public names, operators and flags as plain text, and which changes to them are compatible."""

import argparse
import dataclasses
import enum
import inspect
import typing
from inspect import Parameter

import torch
from torch import nn

import skimconv as sc
from skimconv import cli
from skimconv.compat import sbnet, spconv
from skimconv.compat.spconv import tensorview

# They lack an underscore only because the package shares them between its own modules.
_INTERNAL = {
    *("KnownSites", "check_is_spconv_tensor", "known_sites", "moved", "native", "T"),
    *("checked_state", "dense_kinds", "shaped_like", "pattern", "sites", "source", "target"),
}
_OPERATORS = {
    f"__{name}__"
    for name in "call len iter getitem neg add radd sub rsub mul rmul truediv".split()  # noqa: SIM905
}
_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD


def public_objects():
    """By the name that a user writes. That of a class which is only returned ends in `()`."""
    found = {}
    submodules = filter(inspect.ismodule, (getattr(spconv, name) for name in spconv.__all__))
    for module in sc, sc.nn, sbnet, spconv, *submodules, tensorview:
        for name in getattr(module, "__all__", None) or _own_names(module):
            found[f"{module.__name__}.{name}"] = getattr(module, name)
    report = typing.get_type_hints(sc.profile)["return"]
    return found | {
        "skimconv.optimize()": typing.get_type_hints(sc.optimize)["return"],
        "skimconv.profile()": report,
        "skimconv.profile().layers()": typing.get_args(typing.get_type_hints(report)["layers"])[0],
    }


def _own_names(module):
    return [
        name
        for name, value in vars(module).items()
        if _is_public(name)
        and (name.isupper() or getattr(value, "__module__", None) == module.__name__)
    ]


def _is_public(name):
    return not name.startswith("_") and name not in _INTERNAL


def signatures():
    """For each public name, its kind and then its parameters, if it has any."""
    found = {}
    for name, value in public_objects().items():
        if inspect.isclass(value):
            found[name] = "class" + (_parameters(value) if _is_constructed(name, value) else "")
            found |= {f"{name}.{member}": text for member, text in _members(value).items()}
        else:
            found[name] = f"function{_parameters(value)}" if callable(value) else "attribute"
    return found


def _is_constructed(name, kind):
    """Whether users call the class itself, with arguments that skimconv declares."""
    if name.endswith(("()", ".PrunedWeight", ".IndiceData", "tensorview.Tensor")):
        return False
    return issubclass(kind, tuple) or _is_ours(kind.__init__)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("skimconv")


def _members(kind):
    """Without what PyTorch and Python supply, which depends on their versions."""
    names = {name for base in filter(_is_ours, kind.__mro__) for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, enum.Enum):
        return {each.name: f"attribute {each.value}" for each in kind}
    found = {name: _member(kind, name) for name in names if _is_public(name) or name in _OPERATORS}
    if issubclass(kind, nn.Module) and "forward" in found:
        found["__call__"] = found["forward"]
    return found


def _member(kind, name):
    member = inspect.getattr_static(kind, name, None)
    if isinstance(member, (classmethod, staticmethod)):
        return f"class method{_parameters(getattr(kind, name))}"
    if inspect.isfunction(member):
        return f"method{_parameters(member.__get__(kind))}"
    return "settable property" if getattr(member, "fset", None) else "attribute"


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def keeps_signature(old, new):
    """Whether `new` is `old`, or only adds parameters that no existing call notices."""
    if old == new or (old, new) == ("attribute", "settable property"):
        return True
    (old_kind, _, old_list), (new_kind, _, new_list) = old.partition("("), new.partition("(")
    if old_kind != new_kind or (old_list and not new_list):
        return False
    if not old_list:
        return True
    before, after = _parsed(old_list), _parsed(new_list)
    if any(name not in after or not _is_same(each, after[name]) for name, each in before.items()):
        return False
    if any(each.default is each.empty for name, each in after.items() if name not in before):
        return False
    old_order, new_order = _positional(before), _positional(after)
    takes_any_number = any(each.kind is Parameter.VAR_POSITIONAL for each in before.values())
    return old_order == (new_order if takes_any_number else new_order[: len(old_order)])


def _parsed(parameters):
    return inspect.signature(eval(f"lambda {parameters.removesuffix(')')}: None")).parameters


def _is_same(old, new):
    return (old.kind, repr(old.default)) == (new.kind, repr(new.default))  # 0 is not False


def _positional(parameters):
    return [name for name, each in parameters.items() if each.kind in _POSITIONAL]


def schemas():
    ours = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith("skimconv::"))
    return {str(each).partition("(")[0]: str(each) for each in ours}


def keeps_schema(old, new):
    return torch._C.parse_schema(new).is_backward_compatible_with(torch._C.parse_schema(old))


def flags(parser=None, command="skimconv"):
    """Each command's options by their spellings, and its other arguments by their places."""
    found, place = {}, 0
    for action in (parser or cli._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= flags(subparser, f"{command} {name}")
            continue
        place += not action.option_strings
        for spelling in action.option_strings or [f"#{place}"]:
            found[f"{command} {spelling}"] = {
                "action": type(action).__name__,
                "values": action.nargs,
                "default": repr(action.default),
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    return found


def keeps_flag(old, new):
    """Whether `new` is `old`, or only offers more choices or has become optional."""
    offers_all = new["choices"] is None or (
        old["choices"] is not None and set(old["choices"]) <= set(new["choices"])
    )
    asks_no_more = old["required"] or not new["required"]
    judged = {"choices": None, "required": None}
    return offers_all and asks_no_more and old | judged == new | judged


def newly_required(old, new):
    """The arguments that a released command did not need, and now does."""
    commands = {name.rpartition(" ")[0] for name in old}
    return [
        name
        for name, flag in new.items()
        if flag["required"] and name not in old and name.rpartition(" ")[0] in commands
    ]


def breaks(old, new, keeps):
    """A line for each entry of `old` that `new` lacks, or has changed more than `keeps` allows."""
    return [
        f"{name}: was {entry}, and is {new.get(name, 'gone')}"
        for name, entry in old.items()
        if name not in new or not keeps(entry, new[name])
    ]
