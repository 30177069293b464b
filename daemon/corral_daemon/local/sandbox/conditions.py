"""Conditions on the arguments of a system call."""

from typing import NamedTuple

_INT = 0xFFFF_FFFF  # The kernel ignores the upper half of an int, so the filter must too.


class Equals(NamedTuple):
    argument: int
    value: int
    mask: int = _INT


class Differs(NamedTuple):
    argument: int
    value: int


class Above(NamedTuple):
    argument: int
    value: int


Condition = Equals | Differs | Above


def holds(test: Condition, value: int) -> bool:
    if isinstance(test, Equals):
        return value & test.mask == test.value
    return value > test.value if isinstance(test, Above) else value != test.value
