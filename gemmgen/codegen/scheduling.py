"""From a profile and a job to launches: what is the same for every family."""

from collections.abc import Iterator
from dataclasses import replace

from gemmgen.arithmetic import ceil_div
from gemmgen.codegen import complex_products
from gemmgen.codegen.gemm import NARROW_INDEX_LIMIT, Epilogue, Job, Matrix
from gemmgen.codegen.passes import finish, repack
from gemmgen.codegen.profile import Profile
from gemmgen.codegen.schedule import Schedule
from gemmgen.device.limits import Limits

HELPER_ITEMS = 256


def make_schedule(
    profile: Profile,
    job: Job,
    limits: Limits,
    helper_items: int = HELPER_ITEMS,
    fallback: Profile | None = None,
    probing: bool = False,
) -> Schedule:
    """`fallback` multiplies the values that a profile with a guard cannot."""
    schedule = Schedule(
        limits, min(helper_items, limits.work_items, limits.work_item_sizes[0]), probing
    )
    if job.k == 0:
        job = replace(job, epilogue=replace(job.epilogue, alpha=False))
    if job.element.is_complex:
        real, job = complex_products.as_real(job, schedule)
        if real:
            _add_product(profile, real, schedule, fallback)
        complex_products.finish(job, schedule, real)
    elif job.k == 0:
        finish(_with_safe_bias(job, schedule), schedule, None)
    else:
        _add_product(profile, _with_safe_bias(job, schedule), schedule, fallback)
    return schedule


def ways_to_run(profile: Profile, job: Job) -> Iterator[Job]:
    """The fastest first, then with less workspace. Sizes decide this, so probes come after it."""
    pitch = job.b.pitch * job.b.element.size
    if not job.element.is_complex and profile.copies_b(job.problem, pitch):
        yield replace(job, b=replace(job.b, copy_first=True))
    yield job


def widened_if_needed(job: Job, schedule: Schedule, *profiles: Profile | None) -> Job:
    """With 64-bit indices if a temporary needs them, or a block that overhangs an edge does.

    A kernel works out the addresses of a whole block's lines before it clips or clamps them.
    """
    schedules = [each for each in (schedule, schedule.constants) if each]
    overhang = max(
        max(*x.block, (x.pipeline_depth + 1) * x.k_step(job.element.real)) for x in profiles if x
    )
    reaches = [x.workspace_bytes // 2 + overhang * x.longest_pitch for x in schedules]
    for x, rows, columns in ((job.a, job.m, job.k), (job.b, job.k, job.n), (job.c, job.m, job.n)):
        low, high = x.reach(job.batch, rows + overhang, columns + overhang)
        reaches.append(high - low)
    return replace(job, wide=True) if max(reaches) >= NARROW_INDEX_LIMIT else job


def _add_product(profile: Profile, job: Job, schedule: Schedule, fallback: Profile | None) -> None:
    job = replace(
        job,
        a=_readable(job, schedule, job.a, (job.m, job.k)),
        b=_readable(job, schedule, job.b, (job.k, job.n)),
    )
    prepared = profile.prepare(job, schedule)
    if not prepared.guard:
        _finish_any(prepared, schedule, _multiply(profile, prepared, schedule))
        return
    assert fallback, "a profile with a guard needs a fallback"
    plain = replace(job, guard=replace(prepared.guard, raised=True))
    # A kernel that may yet raise the flag must leave the old C for the fallback.
    apart = job.epilogue.beta and prepared.guard.late
    own, other = _multiply(profile, prepared, schedule, apart), _multiply(fallback, plain, schedule)
    if own and other:
        finish(job, schedule, own, other)
    else:
        _finish_any(replace(job, guard=prepared.guard), schedule, own)
        _finish_any(plain, schedule, other)


def _with_safe_bias(job: Job, schedule: Schedule) -> Job:
    bias = job.epilogue.bias
    if not bias or not bias.values.copy_first:
        return job
    shape = (1, job.n if bias.axis == "column" else job.m)
    values = repack(job, schedule, bias.values, shape, job.element.accumulator)
    return replace(job, epilogue=replace(job.epilogue, bias=replace(bias, values=values)))


def _readable(job: Job, schedule: Schedule, matrix: Matrix, shape: tuple[int, int]) -> Matrix:
    if matrix.order != "S" and matrix.element == job.element and not matrix.copy_first:
        return matrix
    return repack(job, schedule, matrix, shape, job.element, matrix.order.replace("S", "N"))


def _multiply(profile: Profile, job: Job, schedule: Schedule, apart: bool = False) -> Job | None:
    """Returns the job that leaves partial sums, unless the kernel writes C itself."""
    k_part = profile.k_part(job.k, job.element)
    parts = ceil_div(job.k, k_part)
    if job.c.order == "N" and not apart and not profile.leaves_parts(job.element, schedule.limits):
        if profile.split_k > 1:
            job = replace(job, parts=parts, k_part=k_part, adds_up=True)
        profile.add_launches(job, schedule)
        return None
    sums, stride = schedule.allocate(job.element.accumulator, job.batch, job.m, job.n, parts)
    epilogue = Epilogue(scales=job.epilogue.scales)
    partial = replace(
        job, c=sums, epilogue=epilogue, parts=parts, k_part=k_part, part_stride=stride
    )
    profile.add_launches(partial, schedule)
    return partial


def _finish_any(job: Job, schedule: Schedule, partial: Job | None) -> None:
    if partial:
        finish(job, schedule, partial)
