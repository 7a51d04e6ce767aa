"""The hopper family's one launch: its persistent work-groups, scratch memory and binary."""

import math
import re

from gemmgen.arithmetic import ceil_div
from gemmgen.codegen import contract
from gemmgen.codegen.expressions import Size, larger, select, smaller
from gemmgen.codegen.gemm import Gemm
from gemmgen.codegen.last_wave import handover_ticks, share_last_wave
from gemmgen.codegen.schedule import Argument, Launch, Schedule
from gemmgen.errors import Cause, KernelError
from gemmgen.families.hopper.tensor_maps import MAPS_BYTES, MapOffsets, tensor_maps
from gemmgen.families.tensor import TensorProfile
from gemmgen.problem.formats import FLOAT32, UINT64
from gemmgen.problem.strides import ALIGNMENT

# A tensor map reaches a batch through a 32-bit coordinate that counts ALIGNMENT bytes.
_MOST_BUFFER_BYTES = ALIGNMENT * 2**31
_PROBING_GROUPS = 4
# The kernels give tensormap.replace its strides in bytes. Before CUDA 12.5 (PTX 8.5, driver 555)
# it takes them in units of 16 bytes, so a kernel would read and write far outside its buffers.
_LEAST_PTX_VERSION = 8, 5


def add_launch(profile: TensorProfile, gemm: Gemm, schedule: Schedule, sharing_warps: int) -> None:
    """Add the kernel. `sharing_warps` is the number of warps that hold one block's sums."""
    for matrix in (gemm.a, gemm.b, gemm.c):
        batch_bytes = matrix.reach(gemm.batch, 1, 1) * matrix.element.size
        schedule.requirements.append(batch_bytes < _MOST_BUFFER_BYTES)
    resources = profile.resources(gemm.element)
    blocks = contract.block_count(gemm, *resources.block)
    units = _PROBING_GROUPS if schedule.probing else schedule.limits.compute_units
    values, costs = math.prod(resources.block), schedule.limits.architecture.costs
    turn = resources.step_cost(profile.family, schedule.limits, costs) * resources.k_step
    # A probe shares its last wave whether or not that pays.
    handover = 0 if schedule.probing else int(handover_ticks(values, turn, costs))
    # A last wave is shared only if k is not split already.
    turns = select(gemm.parts > 1, 0, ceil_div(gemm.k, resources.k_step))
    wave = share_last_wave(blocks, units, turns, handover)
    slots = wave.blocks * wave.helpers
    groups = smaller(blocks + slots, units)

    def scratch(name: str, size: Size) -> Argument:
        room, _ = schedule.allocate(UINT64, (1,), 1, larger(size // UINT64.size, 1))
        return contract.index(f"{name}_offset", room.offset)

    whole = blocks - wave.blocks
    extra = [
        *contract.sizes(blocks=blocks, whole=whole, helpers=wave.helpers, share=wave.share),
        Argument("__global ulong *restrict", "scratch", slot=schedule.workspace),
        scratch("maps", groups * MAPS_BYTES),
        scratch("help", slots * values * FLOAT32.size),
        scratch("ready", slots * sharing_warps * UINT64.size),
    ]
    if not gemm.guard:
        extra.append(contract.TICKET)
        schedule.needs_ticket = slots  # Only helpers and their owners read the ticket.
    context = profile.context(gemm)
    # The producers load a raw B themselves.
    copied = (context["a"],) if context["b"].raw else (context["a"], context["b"])
    context |= {"profile": profile, "resources": resources, "sharing_warps": sharing_warps}
    context |= {"copied": copied, "maps": tensor_maps(copied, gemm.c.form)}
    context["map_offsets"] = MapOffsets()
    kernel, arguments = contract.gemm_kernel("hopper/gemm", gemm, schedule, extra, **context)
    kernel = kernel._replace(rewrite=retarget)
    schedule.launches.append(Launch(kernel, arguments, groups, resources.local_size))


def retarget(binary: bytes) -> bytes:
    """Turn the driver's PTX for sm_90 into PTX for sm_90a, which it loads but cannot compile to.

    The templates write sm_90a's own instructions as marked comments, which this uncovers.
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
