"""Lets PyTorch's tools find the tensor inside one of our objects, and put another in its place."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from skimconv.core import private


class Container:
    """One tensor that gradients flow through, and indices that say where its elements lie.

    PyTorch looks inside an object in two ways, and `DistributedDataParallel` uses both:

    - As a pytree. The tensor is the only leaf, so a map over the leaves cannot spoil the indices,
      and the result shares whatever was derived from them. Tools put anything in a leaf's place,
      from None to a whole Jacobian, so it is checked where it is used and not here.
    - As a dataclass, which it rebuilds by passing the fields to the constructor.
    """

    _LEAF: ClassVar[str]  # the tensor's name in `vars`; its public one has no underscore
    _FIELDS: ClassVar[tuple[str, ...]]  # arguments of the constructor that are attributes too

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        model = dataclasses.make_dataclass("Fields", cls._FIELDS, init=False, repr=False, eq=False)
        for name in "__dataclass_fields__", "__dataclass_params__":
            setattr(cls, name, getattr(model, name))
        private.register_pytree_node(
            cls,
            _flatten,
            _unflatten,
            serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
            flatten_with_keys_fn=_flatten_with_keys,
        )

    def _places(self) -> tuple[tuple[int, ...], Tensor]:
        """The shape that the indices point into, and the indices."""
        raise NotImplementedError

    def _members_on(self, device: torch.device) -> dict[str, Any]:
        """The members that hold indices, by name, moved to another device."""
        raise NotImplementedError


class _Rest:
    """All of a container but its leaf. Two are equal if their leaves correspond one to one."""

    def __init__(self, container: Container) -> None:
        self.kind = type(container)
        self.members = {**vars(container), container._LEAF: None}
        self.shape, self.indices = container._places()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Rest) or self.shape != other.shape:
            return False
        ours, theirs = self.indices, other.indices
        if ours is theirs or ours.is_meta or theirs.is_meta:
            return ours.shape == theirs.shape
        return torch.equal(ours, theirs.to(ours.device))

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"<{len(self.indices)} places in {list(self.shape)}>"


def _flatten(container: Container) -> tuple[list[Any], _Rest]:
    return [getattr(container, container._LEAF)], _Rest(container)


def _flatten_with_keys(container: Container) -> tuple[list[tuple[Any, Any]], _Rest]:
    (leaf,), rest = _flatten(container)
    return [(private.GetAttrKey(container._LEAF.lstrip("_")), leaf)], rest


def _unflatten(leaves: Iterable[Any], rest: _Rest) -> Container:
    (leaf,) = leaves
    container = object.__new__(rest.kind)
    vars(container).update({**rest.members, rest.kind._LEAF: leaf})
    if isinstance(leaf, Tensor) and leaf.device != rest.indices.device:
        vars(container).update(container._members_on(leaf.device))
    return container
