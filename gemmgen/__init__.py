"""An autotuning GEMM kernel generator for OpenCL."""

from gemmgen import families  # noqa: F401  Importing a family registers it.
from gemmgen.codegen.profile import Profile
from gemmgen.device.discovery import devices
from gemmgen.device.record import Device
from gemmgen.errors import DatabaseWarning, GemmgenError, KernelWarning
from gemmgen.runtime.api import matmul, plan, prepare, queue, to_device
from gemmgen.runtime.plan import Plan
from gemmgen.runtime.recording import record
from gemmgen.store.records import Winner
from gemmgen.tuning.api import tune

__all__ = [
    "DatabaseWarning",
    "Device",
    "GemmgenError",
    "KernelWarning",
    "Plan",
    "Profile",
    "Winner",
    "devices",
    "matmul",
    "plan",
    "prepare",
    "queue",
    "record",
    "to_device",
    "tune",
]
