"""How fast a GPU multiplies, estimated from what its driver reports and its vendor publishes."""

import re

from gemmgen.device.limits import Limits
from gemmgen.device.record import Device
from gemmgen.problem.formats import FLOAT64, Element

# Float32 multiply-adds a cycle in one of the driver's compute units. The first pattern that
# matches the start of "vendor architecture name" applies.
_LANES = {
    r"NVIDIA sm_1\d ": 8,
    r"NVIDIA sm_2\d ": 32,
    r"NVIDIA sm_3\d ": 192,
    r"NVIDIA sm_(60|7\d|80) ": 64,
    r"NVIDIA ": 128,
    # On RDNA, AMD's own drivers count work-group processors, each of two units, and name the chip
    # gfxNNNN. Mesa's and Apple's count units. From gfx11 on, a lane issues two multiply-adds.
    r"AMD gfx10\w ": 128,
    r"AMD gfx1\d\w ": 256,
    r"AMD ": 64,
    # Intel counts vector engines, which are twice as wide on Xe2 and in the data centre.
    r"Intel .*\b(B\d{2,3}|1[34]0V|GPU Max)\b": 16,
    r"Intel ": 8,
    r"(Apple|Qualcomm) ": 128,
}
_UNKNOWN_LANES = 16
_UNKNOWN_CLOCK_MHZ = 1000
# An integrated GPU shares its power and its slower memory with the CPU.
_INTEGRATED_SHARE = 0.5

# The data-centre chips, whose float64 runs at half of float32's rate or better.
_NVIDIA_FAST_FLOAT64 = (60, 70, 80, 90, 100)
_AMD_FAST_FLOAT64 = r"gfx9(0[8a]|[45]\d)\b"
_FAST_SLOWDOWN = 2
_WORST_SLOWDOWN = 64


def slowdown(element: Element, limits: Limits) -> int:
    """How many times longer a multiply-add of `element`'s parts may take than one of float32.

    OpenCL has no query for this, so a GPU that is not known to be better counts as the worst.
    """
    if element.real != FLOAT64:
        return 1
    return _FAST_SLOWDOWN if limits.nvidia_sm in _NVIDIA_FAST_FLOAT64 else _WORST_SLOWDOWN


def estimated_rate(device: Device, element: Element) -> float:
    """A GPU's multiply-adds in a microsecond: good enough to rank GPUs, and no more."""
    identity = device.identity
    text = f"{identity.vendor} {identity.architecture} {identity.name}"
    lanes = next((n for pattern, n in _LANES.items() if re.match(pattern, text)), _UNKNOWN_LANES)
    rate = device.limits.compute_units * lanes * (device.clock_mhz or _UNKNOWN_CLOCK_MHZ)
    slower = slowdown(element, device.limits)
    if re.match(_AMD_FAST_FLOAT64, identity.name):
        slower = min(slower, _FAST_SLOWDOWN)
    return rate / slower * (_INTEGRATED_SHARE if device.unified_memory else 1)
