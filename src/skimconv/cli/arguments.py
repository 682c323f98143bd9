"""Types of command-line arguments."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable


def at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise ArgumentTypeError(f"{text!r} must be a whole number of at least {minimum}")
        return int(text)

    return count


def share(text: str) -> float:
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1:
        raise ArgumentTypeError(f"{text!r} must be a share from 0 to 1, such as 0.1 or 10%")
    return number


def shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in re.split("[x,]", text)]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ArgumentTypeError(f"{text!r} must be positive sizes, such as 1x3x224x224")
    return tuple(map(int, sizes))
