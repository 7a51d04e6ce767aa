"""One device, attached or only described."""

from dataclasses import dataclass

from gemmgen.device.architectures import KIB
from gemmgen.device.identity import Identity, identify
from gemmgen.device.limits import Limits


@dataclass(frozen=True)
class Device:
    index: int | None  # None for a device that is not attached.
    name: str  # As the driver spells it.
    identity: Identity
    limits: Limits
    driver: str
    clock_mhz: int = 0  # Zero where the driver does not say.
    unified_memory: bool = False  # Whether its memory is the host's, as an integrated GPU's is.

    @property
    def attached(self) -> bool:
        return self.index is not None

    def __str__(self) -> str:
        return str(self.identity)


_RV710 = Limits(
    kind="gpu",
    opencl=(1, 0),
    compute_units=2,
    work_items=32,  # The driver reports 128, but builds no GEMM kernel above 32.
    work_item_sizes=(128, 128, 128),
    local_bytes=16 * KIB,
    dedicated_local=False,
    private_bytes=320,
    global_bytes=512 * KIB * KIB,
    allocation_bytes=128 * KIB * KIB,
    argument_bytes=1024,
    address_bits=32,
    vector_width=4,
    float64=False,
    short_stores=False,
    watchdog=True,
)

# The devices that can be tuned for without being attached.
DESCRIBED = (Device(None, "ATI RV710", identify("", "AMD", "ATI RV710", _RV710), _RV710, ""),)
