"""What a device can do."""

from dataclasses import astuple, dataclass, replace
from functools import cached_property

from gemmgen.device.architectures import Architecture, architecture_of


@dataclass(frozen=True, kw_only=True)
class Limits:
    kind: str  # "gpu", "cpu" or "accelerator"
    opencl: tuple[int, int]
    compute_units: int
    work_items: int
    work_item_sizes: tuple[int, ...]
    local_bytes: int
    dedicated_local: bool
    private_bytes: int  # For one work-item. OpenCL has no query for it, so this is a budget.
    global_bytes: int
    allocation_bytes: int
    argument_bytes: int
    address_bits: int
    cache_bytes: int = 0  # What the driver calls the global memory cache.
    vector_width: int  # In floats.
    float64: bool
    short_stores: bool  # Whether a kernel may write fewer than four bytes.
    watchdog: bool = False  # Whether the system may reset the device during a long launch.
    nvidia_sm: int = 0  # Compute capability, as 90 for 9.0, under NVIDIA's own driver.
    model: str = ""  # The vendor and the name, by which the table of architectures knows a chip.

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self)

    def comparable(self, other: "Limits") -> bool:
        """Whether a profile that is good on one device says anything about the other."""
        return (
            self.kind == other.kind
            and self.vector_width == other.vector_width
            and self.dedicated_local == other.dedicated_local
            and (self.kind == "cpu" or 1 / 4 <= self.work_items / other.work_items <= 4)
        )


@dataclass(frozen=True)
class Learned:
    """What failures have shown about one kind of kernel; None where they have shown nothing."""

    work_items: int | None = None
    local_bytes: int | None = None

    def tightest(self, other: "Learned") -> "Learned":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Learned(*(min(filter(None, pair), default=None) for pair in pairs))

    def tighten(self, limits: Limits) -> Limits:
        return replace(
            limits,
            work_items=min(limits.work_items, self.work_items or limits.work_items),
            local_bytes=min(limits.local_bytes, self.local_bytes or limits.local_bytes),
        )
