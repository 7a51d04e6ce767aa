"""What a family hands to the runtime: a list of launches and a workspace size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gemmgen.arithmetic import round_up
from gemmgen.codegen.gemm import CACHE_LINE, Matrix
from gemmgen.device.limits import Limits
from gemmgen.problem.formats import UINT64, Element


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    # A pure change to the compiled binary, for instructions that the compiler refuses.
    rewrite: Callable[[bytes], bytes] | None = None


@dataclass(frozen=True)
class Argument:
    """A kernel parameter and its value: a constant, or a slot that each call fills."""

    type: str
    name: str
    value: np.generic | bytes | None = None
    slot: str | None = None
    count: int = 1  # Of counters, for the slot "counter".

    @property
    def declaration(self) -> str:
        return f"{self.type} {self.name}".replace("* ", "*")


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    helper: bool = False  # Runs with any work-group size.


@dataclass
class Schedule:
    """Launches that run one after another, and the temporaries that they share."""

    limits: Limits
    helper_items: int
    # For a small check, run-time sizes are chosen so that every loop goes round several times.
    probing: bool = False
    launches: list[Launch] = field(default_factory=list)
    workspace_bytes: int = 0
    longest_pitch: int = 0  # Of the temporaries.
    workspace: str = "workspace"
    constants: "Schedule | None" = None  # What runs once for prepared weights.

    def for_passes_over(self, source: Matrix) -> "Schedule":
        if not source.constant:
            return self
        if self.constants is None:
            self.constants = Schedule(self.limits, self.helper_items, workspace="prepared")
            self.constants.allocate_flag()
        return self.constants

    def allocate_flag(self) -> Matrix:
        return self.allocate(UINT64, (1,), 1, 1)[0]

    @property
    def temporary_bytes(self) -> int:
        return self.workspace_bytes + (self.constants.workspace_bytes if self.constants else 0)

    @property
    def all_launches(self) -> list[Launch]:
        return [*(self.constants.launches if self.constants else ()), *self.launches]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.all_launches))

    @property
    def guarded(self) -> bool:
        return any(arg.name == "flag" for launch in self.launches for arg in launch.arguments)

    @property
    def source(self) -> str:
        """Every kernel's source, the family's own first."""
        launches = sorted(self.all_launches, key=lambda launch: "gemm" not in launch.kernel.name)
        sources = dict.fromkeys(launch.kernel.source for launch in launches)
        return "\n/* ---- The next program ---- */\n\n".join(sources)

    def allocate(
        self,
        element: Element,
        batch: tuple[int, ...],
        rows: int,
        columns: int,
        copies: int = 1,
    ) -> tuple[Matrix, int]:
        """Room for `copies` of a row-major temporary: the first, and the stride to the next."""
        # A pitch of 1 would read as column-major.
        pitch = round_up(columns, (CACHE_LINE if columns > 64 else 32) // element.size)
        strides = tuple(
            rows * pitch * math.prod(batch[axis + 1 :]) if size > 1 else 0
            for axis, size in enumerate(batch)
        )
        elements = math.prod(batch) * rows * pitch
        self.longest_pitch = max(self.longest_pitch, pitch)
        start = round_up(self.workspace_bytes, CACHE_LINE)
        self.workspace_bytes = start + copies * elements * element.size
        first = Matrix(self.workspace, element, pitch, 1, strides, True, start // element.size)
        return replace(first, constant=self.workspace == "prepared"), elements

    def add_helper(self, kernel: Kernel, arguments: list[Argument], items: int) -> None:
        size = self.helper_items
        self.launches.append(
            Launch(kernel, tuple(arguments), (round_up(items, size),), (size,), helper=True)
        )
