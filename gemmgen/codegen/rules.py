"""The first gate: rules that hold for every family."""

import math
from collections.abc import Iterator

from gemmgen.codegen.profile import Profile, Refusal, at_most
from gemmgen.device.limits import KIB, Limits
from gemmgen.errors import ProfileError
from gemmgen.problem.formats import FLOAT64, Element
from gemmgen.problem.shapes import Problem, satisfies

# The register file of a GPU's compute unit, and a safe share of a CPU thread's stack.
_GROUP_PRIVATE_BYTES = 256 * KIB


def refusals(profile: Profile, problem: Problem, limits: Limits) -> list[Refusal]:
    """Every reason why `profile` cannot serve `problem` within `limits`."""
    return [
        *element_refusals(problem.element, limits),
        *_size_refusals(profile, problem.element, limits),
        *_precision_refusals(profile, problem),
        *profile.own_refusals(problem, limits),
    ]


def require_valid(profile: Profile, problem: Problem, limits: Limits) -> None:
    if reasons := refusals(profile, problem, limits):
        raise ProfileError("\n  ".join([f"{profile} cannot run {problem}:", *map(str, reasons)]))


def element_refusals(element: Element, limits: Limits) -> Iterator[Refusal]:
    if element == FLOAT64 and not limits.float64:
        yield Refusal("dtype", "float64 (cl_khr_fp64)", "float32")
    if element.size < 4 and not limits.short_stores:
        yield Refusal("dtype", f"2-byte stores for {element}", "4-byte stores")


def _size_refusals(profile: Profile, element: Element, limits: Limits) -> Iterator[Refusal]:
    items = math.prod(profile.local_size)
    yield from at_most("work-group size", items, limits.work_items, "work-items")
    sizes = (*limits.work_item_sizes, 1, 1)
    for axis, size in enumerate(profile.local_size):
        yield from at_most(f"work-group dimension {axis}", size, sizes[axis], "work-items")
    yield from at_most("local memory", profile.local_bytes(element), limits.local_bytes, "bytes")
    private = profile.private_bytes(element)
    yield from at_most("private memory", private, limits.private_bytes, "bytes per work-item")
    yield from at_most(
        "private memory", private * items, _GROUP_PRIVATE_BYTES, "bytes per work-group"
    )


def _precision_refusals(profile: Profile, problem: Problem) -> Iterator[Refusal]:
    offered = profile.precision(problem.element)
    if not satisfies(offered, problem.precision):
        yield Refusal("precision", f'"{problem.precision}"', f'this profile\'s "{offered}"')
