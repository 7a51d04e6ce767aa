"""`gemmgen.record`: which products a program really makes."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemmgen.problem.geometry import geometry_of, problem_of
from gemmgen.problem.shape_files import require_replaceable, write_problems
from gemmgen.problem.shapes import Problem
from gemmgen.problem.strides import Strided
from gemmgen.runtime.operands import OUT, Operands, strided
from gemmgen.runtime.setup import Setup

active: list[Counter[Problem]] = []  # One count of products for each open recording.


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the products made inside the block, on any thread, for `gemmgen tune --shapes`."""
    target = Path(path).absolute()
    require_replaceable(target)
    calls: Counter[Problem] = Counter()
    active.append(calls)
    try:
        yield
    finally:
        active[:] = [each for each in active if each is not calls]
        write_problems(target, calls)


def problem_for(setup: Setup, operands: Operands, shape: tuple[int, ...]) -> Problem:
    """The product as it is looked up, whatever panels it is then cut into."""
    layouts = [
        (x is not None and strided(x))
        or Strided.contiguous(setup.element, shape if x is None else x.shape)
        for x in operands[: OUT + 1]
    ]
    return problem_of(geometry_of(layouts, False), setup.element, setup.options.precision)
