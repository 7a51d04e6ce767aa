"""The first gate: rules that hold for every family."""

from collections.abc import Iterator

from gemmgen.codegen.profile import Profile, Refusal, at_most
from gemmgen.device.limits import Limits
from gemmgen.errors import ProfileError
from gemmgen.problem.formats import FLOAT64
from gemmgen.problem.shapes import Kind, satisfies


def refusals(profile: Profile, kind: Kind, limits: Limits) -> list[Refusal]:
    """Every reason why `profile` cannot serve problems of `kind` within `limits`."""
    return [*_shared_refusals(profile, kind, limits), *profile.own_refusals(kind, limits)]


def require_valid(profile: Profile, kind: Kind, limits: Limits) -> None:
    if reasons := refusals(profile, kind, limits):
        opening = f"{profile} cannot run {kind.element} {kind.layout}:"
        raise ProfileError("\n  ".join([opening, *map(str, reasons)]))


def _shared_refusals(profile: Profile, kind: Kind, limits: Limits) -> Iterator[Refusal]:
    element = kind.element
    if element == FLOAT64 and not limits.float64:
        yield Refusal("dtype", "float64 (cl_khr_fp64)", "float32")
    if element.size < 4 and not limits.short_stores:
        yield Refusal("dtype", f"2-byte stores for {element}", "4-byte stores")
    needs = profile.resources(element)
    yield from at_most("work-group size", needs.items, limits.work_items, "work-items")
    sizes = (*limits.work_item_sizes, 1, 1)
    for axis, size in enumerate(needs.local_size):
        yield from at_most(f"work-group dimension {axis}", size, sizes[axis], "work-items")
    yield from at_most("local memory", needs.local_bytes, limits.local_bytes, "bytes")
    private, most = needs.private_bytes, limits.architecture.group_private_bytes
    yield from at_most("private memory", private, limits.private_bytes, "bytes per work-item")
    yield from at_most("private memory", private * needs.items, most, "bytes per work-group")
    offered = profile.scheme(element).precision
    if not satisfies(offered, kind.precision):
        yield Refusal("precision", f'"{kind.precision}"', f'this profile\'s "{offered}"')
