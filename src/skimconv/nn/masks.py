"""Shows that a parametrization multiplies by one mask, whatever the weight, the mode or the call.

Today's values cannot show that: a threshold or a dropout may give the same. So a copy runs while
its operations are watched. They must be linear in the weight, draw no random number and change no
state. What such a function does to a few probes then tells what it is.
"""

import copy
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skimconv.core import private
from skimconv.nn.references import held_by

# Beside views, and each with its in-place form.
_LINEAR = {"mul", "where", "masked_fill", "index_put", "index_fill", "tril", "triu", "clone"}
_LINEAR |= {"_to_copy", "_unsafe_view"}


class _NotAMaskError(Exception):
    pass


class _LinearOnly(private.DispatchMode):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.derived = {weight.untyped_storage()}

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Sequence[Any] = (), named: Any = None
    ) -> Any:
        leaves = private.tree_leaves((arguments, named))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        constants = [each for each in tensors if each.untyped_storage() not in self.derived]
        if torch.Tag.nondeterministic_seeded in op.tags or any(c.requires_grad for c in constants):
            raise _NotAMaskError
        name, degree = op.overloadpacket.__name__.removesuffix("_"), len(tensors) - len(constants)
        result = op(*arguments, **named or {})
        if degree and not (name.endswith("_like") or name.startswith("new_")):
            if degree > 1 or not (op.is_view or name in _LINEAR):
                raise _NotAMaskError
            self.derived.update(each.untyped_storage() for each in private.tree_leaves(result))
        return result


def fixed_mask(chain: Any) -> Tensor | None:
    """The elements that a `ParametrizationList` keeps, if it does nothing else."""
    try:
        with torch.inference_mode(False):
            return _probe(copy.deepcopy(chain))
    except Exception:  # noqa: BLE001 - whatever a probe raises, nothing has been shown
        return None


def _probe(chain: Any) -> Tensor:
    (weight,), own = chain.parameters(), set(chain.modules())
    opaque = Iterator, random.Random, np.random.Generator, np.random.RandomState
    for each in held_by(chain):  # state that cannot be watched
        if isinstance(each, opaque) or (isinstance(each, nn.Module) and each not in own):
            raise _NotAMaskError
    weight.requires_grad_().data = torch.ones_like(weight)
    kept = _watched_call(chain, weight) != 0
    generator = torch.Generator(weight.device)
    weight.data = torch.empty_like(weight).normal_(generator=generator)
    for training, with_gradients in itertools.product([False, True], repeat=2):
        with torch.set_grad_enabled(with_gradients):
            found = [_watched_call(chain.train(training), weight)]
        if with_gradients:  # a straight-through estimator trains what it masks
            found += torch.autograd.grad(found[0], weight, weight.detach())
        if not all(torch.equal(each, weight * kept) for each in found):
            raise _NotAMaskError
    return kept


def _watched_call(chain: nn.Module, weight: Tensor) -> Tensor:
    held, draws = list(held_by(chain)), generator_states()
    values = [(each, each.detach().clone()) for each in held if isinstance(each, Tensor)]
    with _LinearOnly(weight):
        result: Tensor = chain()
    if (
        (result.shape, result.dtype) != (weight.shape, weight.dtype)
        or [*map(id, held)] != [*map(id, held_by(chain))]
        or draws != generator_states()
        or not all(torch.equal(*pair) for pair in values)
    ):
        raise _NotAMaskError
    return result


def generator_states() -> tuple[Any, ...]:
    """Of Python and NumPy, whose draws PyTorch does not see."""
    _, keys, *position = np.random.get_state()  # noqa: NPY002
    return random.getstate(), bytes(keys), position  # type: ignore[arg-type]
