"""What a tuning run works through."""

from collections.abc import Iterable
from dataclasses import dataclass

from gemmgen.device.limits import Limits
from gemmgen.device.record import Device
from gemmgen.device.selection import supports
from gemmgen.errors import DeviceError
from gemmgen.families.defaults import suitable_families
from gemmgen.families.profile import FAMILIES, Profile
from gemmgen.problem import Problem, Shape, require_choice
from gemmgen.runtime.geometry import job_of


@dataclass(frozen=True)
class Target:
    problem: Problem
    family: type[Profile]
    weight: float = 1  # Its share of the budget.

    def __str__(self) -> str:
        return f"{self.problem} {self.family.family}"


def default_shapes(limits: Limits) -> list[tuple[Shape, str]]:
    """A large square, a small one and two thin products, with the layout that each is met in."""
    side = 1024
    if limits.kind == "gpu":
        units = limits.compute_units
        side = 4096 if units >= 48 else 2048 if units >= 16 else 1024 if units > 4 else 512
    return [
        (Shape(side, side, side), "NN"),
        (Shape(side // 4, side // 4, side // 4), "NN"),
        (Shape(side // 8, side, side), "NT"),
        (Shape(16, side, side), "NN"),
    ]


def targets_for(device: Device, problems: Iterable[Problem], family: str | None) -> list[Target]:
    if family is not None:
        require_choice("family", family, FAMILIES)
    targets = []
    for asked in problems:
        require_fit(device, asked)
        # As `matmul` will look it up: a single column is multiplied as a single row, and so on.
        problem = job_of(asked, device.limits.kind).problem
        suitable = [FAMILIES[family]] if family else suitable_families(problem, device.limits)
        targets.append(Target(problem, suitable[0]))
        if not family and not suitable[0].portable:
            targets.append(Target(problem, FAMILIES["blocked"], weight=0.6))
    return list(dict.fromkeys(targets))


def require_fit(device: Device, problem: Problem) -> None:
    if not supports(device, problem.element):
        raise DeviceError(f"{device} cannot compute in {problem.element}")
    limits, sizes = device.limits, problem.operand_bytes
    if max(sizes) > limits.allocation_bytes or sum(sizes) > limits.global_bytes:
        raise DeviceError(
            f"{problem} needs buffers of {', '.join(map(str, sizes))} bytes, but {device} allows "
            f"{limits.allocation_bytes} in one and {limits.global_bytes} in all"
        )
