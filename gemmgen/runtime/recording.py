"""`gemmgen.record`: which products a program really makes."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemmgen.problem.shape_files import require_replaceable, write_problems
from gemmgen.problem.shapes import Problem
from gemmgen.problem.strides import Strided, make_job
from gemmgen.runtime.operands import Operands, strided
from gemmgen.runtime.request import Request

active: list[Counter[Problem]] = []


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


def note(problem: Problem) -> None:
    for calls in active:
        calls[problem] += 1


def problem_of(request: Request, operands: Operands) -> Problem:
    """The product as it is looked up, whatever panels it is then cut into."""
    a, b, out = (
        None if x is None else strided(x) or Strided.contiguous(request.element, x.shape)
        for x in operands[:3]
    )
    assert a and b
    result = out or request.dense_result
    return make_job(a, b, result, request.element, request.options.precision).problem
