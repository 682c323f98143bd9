"""Whether a GPU may round the float32 factors of a product with sparse input to TF32.

A *rule* says so when it is asked. It is PyTorch's switch for convolutions, unless a drop-in's
original follows another.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TypeAlias

from skimconv.core import private

Rule: TypeAlias = Callable[[], bool]

_rule = contextvars.ContextVar[Rule]("tf32_rule", default=private.convolutions_may_use_tf32)


def tf32_rule() -> Rule:
    """The one in force. A gradient's is that of its forward call."""
    return _rule.get()


@contextlib.contextmanager
def tf32_by(rule: Rule) -> Iterator[None]:
    """Meanwhile, in this thread. `torch.compile` cannot carry it into a graph."""
    token = _rule.set(rule)
    try:
        yield
    finally:
        _rule.reset(token)
