"""A schedule as a Python function of its symbols, so that a new shape costs microseconds."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from gemmgen.codegen.expressions import PYTHON, Expression, Printer
from gemmgen.codegen.gemm import NARROW_INDEX_LIMIT
from gemmgen.codegen.schedule import FIRST_GROUP, Argument, Launch, Schedule

# The launch's position in its schedule, its global size, and its arguments that vary with the
# shape: each one's position followed by its bytes.
SizedLaunch = tuple[int, tuple[int, ...], tuple[Any, ...]]


class Sizes(NamedTuple):
    """What a schedule's expressions come to for one shape."""

    launches: list[SizedLaunch]
    workspace_bytes: int
    counters: int
    needs_ticket: bool
    feasible: bool
    constants: "Sizes | None"

    @property
    def temporary_bytes(self) -> int:
        return self.workspace_bytes + (self.constants.workspace_bytes if self.constants else 0)


def evaluator(schedule: Schedule) -> Callable[..., Sizes | None]:
    """The function gives None if the schedule's indices are too narrow for those sizes."""
    show = Printer(PYTHON)
    names: dict[str, Any] = {"Sizes": Sizes}

    def packed(argument: Argument) -> str:
        code = packing_code(argument, schedule.wide)
        names[f"pack_{code}"] = struct.Struct(f"={code}").pack
        return f"pack_{code}({', '.join(map(show, _values(argument)))})"

    def sized(position: int, launch: Launch) -> str:
        varying = (f"{i}, {packed(x)}, " for i, x in enumerate(launch.arguments) if varies(x))
        groups, loop = show(launch.groups), ""
        if launch.groups_at_once is not None:
            first, step = FIRST_GROUP.name, show(launch.groups_at_once)
            groups, loop = (
                f"min({step}, {groups} - {first})",
                f"for {first} in range(0, {groups}, {step})",
            )
        items, *others = launch.local_size
        size = ", ".join([f"{groups} * {items}", *map(str, others)])
        text = f"({position}, ({size},), ({''.join(varying)}))"
        return f"*[{text} {loop}]" if loop else text

    def sizes(each: Schedule) -> str:
        launches = ", ".join(sized(*numbered) for numbered in enumerate(each.launches))
        scalars = map(show, (each.workspace_bytes, each.counters, each.needs_ticket))
        feasible = " and ".join(map(show, each.requirements)) or "True"
        constants = sizes(each.constants) if each.constants else "None"
        return f"Sizes([{launches}], {', '.join(scalars)}, {feasible}, {constants})"

    result = sizes(schedule)
    if not schedule.wide:
        narrow = (f"{show(index)} < {NARROW_INDEX_LIMIT}" for index in schedule.indices)
        result = f"{result} if {' and '.join(narrow)} else None"
    body = "".join(f"    {name} = {text}\n" for text, name in show.assignments.items())
    # The text holds only numbers and gemmgen's own names.
    exec(f"def evaluate({', '.join(schedule.symbols)}):\n{body}    return {result}", names)
    evaluate: Callable[..., Sizes | None] = names["evaluate"]
    return evaluate


def varies(argument: Argument) -> bool:
    return any(isinstance(value, Expression) for value in _values(argument))


def packing_code(argument: Argument, wide: bool) -> str:
    """For the struct module."""
    long = "ulong" in argument.type or (wide and "index_t" in argument.type)
    return "q" if long else "i" * len(_values(argument))


def constant_bytes(argument: Argument, wide: bool) -> bytes:
    return struct.pack(f"={packing_code(argument, wide)}", *_values(argument))


def _values(argument: Argument) -> tuple[Any, ...]:
    return argument.value if isinstance(argument.value, tuple) else (argument.value,)
