"""One device, attached or only described."""

from dataclasses import dataclass

from gemmgen.device.identity import Identity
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
