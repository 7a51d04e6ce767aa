"""The hopper family's one launch: its persistent work-groups, scratch memory and binary."""

import math
import re
from dataclasses import replace

import numpy as np

from gemmgen.arithmetic import ceil_div
from gemmgen.choice.cost import plan_last_wave
from gemmgen.codegen import contract, last_wave
from gemmgen.codegen.gemm import ALIGNMENT, Job
from gemmgen.codegen.last_wave import LastWave
from gemmgen.codegen.rendering import render
from gemmgen.codegen.schedule import Argument, Kernel, Launch, Schedule
from gemmgen.errors import Cause, KernelError
from gemmgen.families.tensor import TensorProfile
from gemmgen.problem.formats import FLOAT32, UINT64

MAPS_BYTES = 3 * 128  # A work-group's tensor maps, for A, B and C.
# A tensor map reaches a batch through a 32-bit coordinate that counts ALIGNMENT bytes.
_MOST_BUFFER_BYTES = ALIGNMENT * 2**31
_PROBING_GROUPS = 4
# The kernels give tensormap.replace its strides in bytes. Before CUDA 12.5 (PTX 8.5, driver 555)
# it takes them in units of 16 bytes, so a kernel would read and write far outside its buffers.
_LEAST_PTX_VERSION = 8, 5


def add_launch(profile: TensorProfile, job: Job, schedule: Schedule, sharing_warps: int) -> None:
    """`sharing_warps` hold one block's sums between them."""
    for matrix in (job.a, job.b, job.c):
        if matrix.reach(job.batch, 1, 1)[1] * matrix.element.size >= _MOST_BUFFER_BYTES:
            raise KernelError(Cause.MEMORY, "the batch is beyond the reach of a tensor map")
    blocks = contract.block_count(job, *profile.block)
    units = _PROBING_GROUPS if schedule.probing else schedule.limits.compute_units
    wave = _last_wave(profile, job, blocks, units, schedule.probing)
    slots = wave.blocks * wave.helpers
    groups = min(blocks + slots, units)

    def scratch(name: str, size: int) -> Argument:
        room, _ = schedule.allocate(UINT64, (1,), 1, max(size // UINT64.size, 1))
        return contract.index(f"{name}_offset", room.offset, job.wide)

    whole = blocks - wave.blocks
    # With no helpers nothing reads the ticket, so no call needs to set a new one.
    ticket = contract.TICKET if slots else replace(contract.TICKET, slot=None, value=np.uint64(0))
    arguments = [
        *contract.gemm_arguments(job),
        *contract.sizes(blocks=blocks, whole=whole, helpers=wave.helpers, share=wave.share),
        Argument("__global ulong *restrict", "scratch", slot=schedule.workspace),
        scratch("maps", groups * MAPS_BYTES),
        scratch("help", slots * math.prod(profile.block) * FLOAT32.size),
        scratch("ready", slots * sharing_warps * UINT64.size),
        *([] if job.guard else [ticket]),
    ]
    arguments, bundled = contract.bundle_sizes(arguments, schedule.limits)
    a, b = profile.tiles(job)
    source = render(
        "hopper/gemm",
        arguments,
        profile=replace(profile, split_k=1),
        variant=contract.Variant.of(job),
        element=job.element,
        bundled=bundled,
        a=a,
        b=b,
    )
    kernel, local_size = Kernel("gemm_hopper", source, retarget), profile.local_size
    schedule.launches.append(
        Launch(kernel, tuple(arguments), (groups * local_size[0],), local_size)
    )


def _last_wave(
    profile: TensorProfile, job: Job, blocks: int, units: int, probing: bool
) -> LastWave:
    if job.parts > 1:
        return LastWave()
    if probing:  # Whether or not it pays.
        turns = ceil_div(job.k, profile.k_step(job.element))
        return next(last_wave.options(blocks, units, turns), LastWave())
    return plan_last_wave(profile, job.element, blocks, job.k, units)[0]


def retarget(binary: bytes) -> bytes:
    """NVIDIA's compiler targets sm_90, but its binaries are PTX text, and sm_90a loads.

    The template writes what only sm_90a knows as marked comments.
    """
    ptx, targets = re.subn(rb"(?m)^\.target sm_90\b", b".target sm_90a", binary.rstrip(b"\0"))
    # setmaxnreg takes effect only if the kernel's register count is fixed at its entry.
    ptx, kernels = re.subn(rb"(?m)^\.reqntid .*$", rb"\g<0>\n.minnctapersm 1", ptx)
    version = re.search(rb"(?m)^\.version (\d+)\.(\d+)", ptx)
    if not version or (targets, kernels) != (1, 1):
        raise KernelError(Cause.BUILD, "the driver's binary is not PTX for sm_90", "gemm_hopper")
    major, minor = map(int, version.groups())
    if (major, minor) < _LEAST_PTX_VERSION:
        need = "the hopper family needs NVIDIA's driver 555 or later"
        raise KernelError(Cause.BUILD, f"{need}; this one has PTX {major}.{minor}", "gemm_hopper")
    return ptx.replace(b"//sm90a ", b"")
