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


def picture_size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text)):
        raise ArgumentTypeError(f"{text!r} must be WIDTHxHEIGHT, each below 10000, such as 640x360")
    return int(found[1]), int(found[2])


def finite(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ArgumentTypeError(f"{text!r} must be a number")
    return number


def not_negative(text: str) -> float:
    if (number := finite(text)) < 0:
        raise ArgumentTypeError(f"{text!r} must not be negative")
    return number


def positive(text: str) -> float:
    if (number := finite(text)) <= 0:
        raise ArgumentTypeError(f"{text!r} must be above 0")
    return number


def several(one: Callable[[str], float]) -> Callable[[str], list[float]]:
    """Separated by commas."""
    return lambda text: [one(each) for each in text.split(",")]
