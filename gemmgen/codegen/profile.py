"""What every family's profile is: a value with a text form, rules, a search space and launches."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from gemmgen.arithmetic import ceil_div, round_up
from gemmgen.codegen.gemm import Job
from gemmgen.codegen.schedule import Schedule
from gemmgen.device.limits import Limits
from gemmgen.errors import ProfileError
from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import Problem

MAX_TEXT = 1000
MOST_PARTS = 4096
FAMILIES: dict[str, type["Profile"]] = {}

Space = Mapping[str, Sequence[int | str]]

_VIENNACL_FIELDS = "vector items_m block_k items_n tile_m unroll_k tile_n a_local b_local"


def between(low: int, high: int, default: int) -> Any:
    """A whole-number field with the limits past which it is refused unseen."""
    return field(default=default, metadata={"allowed": range(low, high + 1)})


def one_of(*choices: int | str, default: int | str) -> Any:
    return field(default=default, metadata={"allowed": choices})


@dataclass(frozen=True)
class Refusal:
    rule: str
    need: str
    limit: str

    def __str__(self) -> str:
        return f"{self.rule}: needs {self.need}, but the limit is {self.limit}"


def at_most(rule: str, need: int, limit: int, unit: str) -> Iterator[Refusal]:
    if need > limit:
        yield Refusal(rule, f"{need} {unit}", str(limit))


@dataclass(frozen=True, kw_only=True)
class Profile(ABC):
    """One configuration of one family's kernel."""

    family: ClassVar[str]
    rank: ClassVar[int]  # Of the families that suit a device, the highest is tried first.
    portable: ClassVar[bool] = True
    shares_last_wave: ClassVar[bool] = False  # See last_wave.py.
    # For the cost model, in multiply-adds: a byte's way into a block, and how long a work-group
    # that is alone waits in each turn of its loop and at its start.
    load_cost: ClassVar[float] = 2.2
    turn_latency: ClassVar[float] = 50_000
    start_latency: ClassVar[float] = 490_000
    uncached_turn: ClassVar[float] = 0  # The least that a turn takes if main memory feeds it.

    split_k: int = between(1, MOST_PARTS, default=1)

    def __init_subclass__(cls) -> None:
        if "family" in vars(cls):
            FAMILIES[cls.family] = cls

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, allowed = getattr(self, spec.name), spec.metadata["allowed"]
            if type(value) is not type(spec.default) or value not in allowed:
                wanted = (
                    f"from {allowed[0]} to {allowed[-1]}"
                    if isinstance(allowed, range)
                    else "one of " + ", ".join(map(str, allowed))
                )
                raise ProfileError(f"{spec.name} must be {wanted}, not {value!r}")

    @staticmethod
    def parse(text: str) -> "Profile":
        """Read `family:name=value,...`, or ViennaCL's nine numbers."""
        if not isinstance(text, str) or len(text) > MAX_TEXT:
            raise ProfileError(f"a profile is a text of at most {MAX_TEXT} characters")
        family, _, settings = text.strip().lower().partition(":")
        if family.strip() not in FAMILIES:
            return _parse_viennacl(text)
        kind = FAMILIES[family.strip()]
        names = [spec.name for spec in fields(kind)]
        values: dict[str, Any] = {}
        for setting in filter(str.strip, settings.split(",")):
            name, _, value = (part.strip() for part in setting.partition("="))
            if name not in names:
                raise ProfileError(f"{kind.family} has no field {name!r}, only {', '.join(names)}")
            if name in values:
                raise ProfileError(f"{name} is given twice")
            values[name] = int(value) if re.fullmatch("-?[0-9]+", value) else value
        return kind(**values)

    def __str__(self) -> str:
        names = [spec.name for spec in fields(self)]
        own_first = [*names[1:], names[0]]
        return f"{self.family}:" + ",".join(f"{name}={getattr(self, name)}" for name in own_first)

    @classmethod
    @abstractmethod
    def suits(cls, problem: Problem, limits: Limits) -> bool:
        """Whether the family is worth trying here without being asked for."""

    @classmethod
    @abstractmethod
    def space(cls, problem: Problem, limits: Limits) -> Space:
        """The values to search for each field, in order of size. Split-K is added for all."""

    @classmethod
    @abstractmethod
    def defaults(cls, problem: Problem, limits: Limits) -> Iterator[Self]:
        """Good first guesses, the best for a large product first."""

    @property
    @abstractmethod
    def block(self) -> tuple[int, int]:
        """The rows and columns of C that a work-group computes at a time."""

    @abstractmethod
    def k_step(self, element: Element) -> int:
        """How much of k one turn of the main loop takes."""

    @property
    @abstractmethod
    def local_size(self) -> tuple[int, ...]: ...

    @abstractmethod
    def local_bytes(self, element: Element) -> int: ...

    @abstractmethod
    def private_bytes(self, element: Element) -> int: ...

    @abstractmethod
    def add_launches(self, job: Job, schedule: Schedule) -> None:
        """Multiply a job whose A and B have a contiguous side and whose C is row-major."""

    def k_part(self, k: int, element: Element) -> int:
        """How much of `k` each part of the split takes, in whole turns of the main loop."""
        return round_up(ceil_div(k, self.split_k), self.k_step(element))

    def leaves_parts(self, element: Element, limits: Limits) -> bool:
        """Whether it takes another launch to add up the parts of k."""
        return self.split_k > 1

    def own_refusals(self, problem: Problem, limits: Limits) -> Iterator[Refusal]:
        """The family's rules, beyond those in rules.py."""
        return iter(())

    def suits_layout(self, layout: str) -> bool:
        """False if its speed in one layout says nothing of its speed in this one."""
        return True

    def is_outgrown_by(self, problem: Problem) -> bool:
        """Whether it would slow down on a product this large, unseen by the cost model."""
        return False

    def precision(self, element: Element) -> str:
        return "fma"

    def speedup(self, element: Element) -> float:
        """The family's peak rate, as a multiple of the device's float32 multiply-adds."""
        return 4 / element.accumulator.size

    @property
    def k_slices(self) -> int:
        """How many sums a work-group keeps for each value of its block."""
        return 1

    @property
    def pipeline_depth(self) -> int:
        """The turns of the main loop after which its buffers are used again."""
        return 1

    def needs_fallback(self, element: Element) -> bool:
        """Whether `prepare` sets a guard, for values that only plain arithmetic gets right."""
        return False

    def bytes_loaded(self, element: Element) -> int:
        """By a work-group, for one step of k."""
        return element.size * sum(self.block)

    def passes(self, problem: Problem) -> list[int]:
        """For the cost model: the bytes that each launch besides the main one moves."""
        return []

    def straddles_cache_lines(self, problem: Problem) -> bool:
        """For the cost model: whether its loads each touch two lines, and that can hold it up."""
        return False

    def copies_b(self, problem: Problem, pitch: int) -> bool:
        """Whether it pays to copy a B that the kernel could read as it lies. `pitch` is bytes."""
        return False

    def prepare(self, job: Job, schedule: Schedule) -> Job:
        """Add any passes that bring the operands into the form that the kernel reads."""
        return job

    def simplified(self) -> Self:
        """The same kernel with the fields that have no effect on it set to one value."""
        return self


def _parse_viennacl(text: str) -> Profile:
    words = re.split(r"\s*[,\s]\s*", text.strip().strip("()[]{}").strip().lower())
    numbers = [{"true": "1", "false": "0"}.get(word, word) for word in words]
    if len(numbers) != 9 or not all(re.fullmatch("-?[0-9]+", number) for number in numbers):
        raise ProfileError(
            f"cannot read the profile {text[:80]!r}; write FAMILY:name=value,... "
            f"({', '.join(FAMILIES)}) or ViennaCL's nine numbers, such as 1,8,32,8,4,4,4,1,0"
        )
    values: dict[str, Any] = dict(zip(_VIENNACL_FIELDS.split(), map(int, numbers), strict=True))
    return FAMILIES["blocked"](**values)
