"""Whole-number expressions of a call's sizes, which print as Python or as C.

Code that builds a schedule does ordinary arithmetic on them. Division and remainder are only for
values that are not negative, where the two languages agree.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

Size: TypeAlias = Any  # An int or an Expression; in the cost model, an array.

_COMMON = {name: f"{{0}} {name} {{1}}" for name in ("+", "-", "*", "%", "<", "<=")}
PYTHON = _COMMON | {"//": "{0} // {1}", "select": "{1} if {0} else {2}"}
C = _COMMON | {"//": "{0} / {1}", "select": "{0} ? {1} : {2}"}


def _operator(name: str, reflected: bool = False) -> Callable[[Size, Size], Size]:
    def apply(self: Size, other: Size) -> Size:
        left, right = (other, self) if reflected else (self, other)
        if type(other) is int:
            if name == "*" and other == 0:
                return 0
            if (name, other) in (("+", 0), ("*", 1)) or (name, right) in (("-", 0), ("//", 1)):
                return self
        return expression(name, left, right)

    return apply


class Expression:
    """An operation and its operands; or, with none, a symbol."""

    __slots__ = ("name", "operands")

    def __init__(self, name: str, *operands: Size) -> None:
        self.name, self.operands = name, operands

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__ = _operator("%")
    __lt__, __gt__ = _operator("<"), _operator("<", reflected=True)
    __le__, __ge__ = _operator("<="), _operator("<=", reflected=True)

    def __abs__(self) -> Size:
        return larger(self, 0 - self)

    def __bool__(self) -> bool:
        raise TypeError("a schedule cannot branch on a size; use select()")


# Schedules have most of their expressions in common. Sharing them spares the garbage collector.
expression = lru_cache(maxsize=2**15)(Expression)


def select(condition: Size, if_true: Size, if_false: Size) -> Size:
    """Both alternatives are evaluated, so neither may divide by zero."""
    if isinstance(condition, Expression):
        return expression("select", condition, if_true, if_false)
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def smaller(first: Size, second: Size) -> Size:
    return select(first < second, first, second)


def larger(first: Size, second: Size) -> Size:
    return select(first < second, second, first)


class Printer:
    """Prints expressions as a list of assignments, in which each value is computed once."""

    def __init__(self, syntax: dict[str, str], symbols: dict[str, str] | None = None) -> None:
        """`symbols` has the text for each symbol that is not printed as its name."""
        self.assignments: dict[str, str] = {}  # Each variable's name, by its right-hand side.
        self._syntax, self._symbols = syntax, symbols or {}
        self._printed: dict[Expression, str] = {}

    def __call__(self, size: Size) -> str:
        """A number, a symbol, or the variable that holds `size`."""
        if not isinstance(size, Expression):
            return str(int(size))
        if not size.operands:
            return self._symbols.get(size.name, size.name)
        if size not in self._printed:
            text = self._syntax[size.name].format(*map(self, size.operands))
            self._printed[size] = self.assignments.setdefault(text, f"v{len(self.assignments)}")
        return self._printed[size]
