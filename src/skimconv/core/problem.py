"""How far a convolution's rounding may depart from that of a direct sum."""

import enum

# Under `LOCAL`, an input up to about this many times the size of an output's own may be mixed in.
MOST_CONTRAST = 64


class Rounding(enum.Enum):
    ANY = enum.auto()  # a huge or non-finite input may spoil outputs whose windows do not hold it
    LOCAL = enum.auto()  # it may not, since those outputs will outlive it
    DIRECT = enum.auto()  # no more than a direct sum
