"""The options that say what to work on, shared by most commands."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from gemmgen.codegen.profile import FAMILIES
from gemmgen.device.record import Device
from gemmgen.device.selection import DeviceSpec
from gemmgen.problem.formats import FLOAT32, Element, float_element
from gemmgen.problem.geometry import as_looked_up
from gemmgen.problem.shape_files import read_problems
from gemmgen.problem.shapes import LAYOUTS, PRECISIONS, Problem, Shape
from gemmgen.store.records import Winner
from gemmgen.tuning.api import ShapeSpec, resolve

db_option = click.option(
    "--db", type=click.Path(dir_okay=False, path_type=Path), help="The profile database."
)

_OPTIONS = (
    click.option("--device", help="A name fragment, or an index from `gemmgen devices`."),
    click.option("--dtype", multiple=True, help="Such as float32 or f16. Repeatable."),
    click.option(
        "--shape", multiple=True, metavar="[BATCH:]MxNxK", help="Or one side. Repeatable."
    ),
    click.option("--shapes", type=click.Path(path_type=Path), help="A CSV file with m, n and k."),
    click.option(
        "--layout",
        multiple=True,
        type=click.Choice(LAYOUTS, case_sensitive=False),
        metavar="NN|NT|TN|TT",
        help="T: that operand is stored transposed. Repeatable.",
    ),
    click.option(
        "--precision", type=click.Choice(PRECISIONS, case_sensitive=False), default="full"
    ),
    click.option("--family", type=click.Choice(sorted(FAMILIES), case_sensitive=False)),
    db_option,
)


@dataclass(frozen=True)
class What:
    device: DeviceSpec
    dtypes: tuple[str, ...]
    shapes: tuple[str, ...]
    shapes_file: Path | None
    layouts: tuple[str, ...]
    precision: str
    family: str | None
    db: Path | None

    @property
    def has_shapes(self) -> bool:
        return bool(self.shapes or self.shapes_file)

    @property
    def elements(self) -> list[Element]:
        return [float_element(dtype) for dtype in self.dtypes]

    @functools.cached_property
    def stored_shapes(self) -> set[Shape]:
        """The shapes asked for, as winners hold them: real, and a single column as a single row."""
        elements = self.elements or [FLOAT32]
        asked = [Problem(Shape.parse(text), x) for text in self.shapes for x in elements]
        if self.shapes_file:
            asked += read_problems(self.shapes_file, elements, ["NN"], "full")
        as_rows = {as_looked_up(x).shape for x in asked if x.shape.n == 1}
        return as_rows | {x.real.shape for x in asked}

    def among(self, winners: list[Winner]) -> list[Winner]:
        """The winners that the options select. An option that is not given selects all."""
        shapes, elements = self.stored_shapes, [x.real for x in self.elements]
        return [
            winner
            for winner in winners
            if self.family in (None, winner.profile.family)
            and (not shapes or winner.problem.shape in shapes)
            and (not elements or winner.problem.element in elements)
            and (not self.layouts or winner.problem.layout in self.layouts)
        ]

    def resolve(self, most: int | None = None) -> tuple[Device, list[Problem]]:
        shapes: list[ShapeSpec] = list(self.shapes)
        if self.shapes_file:
            elements = self.elements or [FLOAT32]
            layouts = list(self.layouts) or ["NN"]
            shapes += read_problems(self.shapes_file, elements, layouts, self.precision, most)
        return resolve(self.device, shapes or None, self.dtypes, self.layouts, self.precision, most)


def what_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes the options to the command as one `what`."""

    @functools.wraps(command)
    def gathered(**options: Any) -> None:
        names = ("device", "dtype", "shape", "shapes", "layout", "precision", "family", "db")
        command(what=What(*(options.pop(name) for name in names)), **options)

    for option in reversed(_OPTIONS):
        gathered = option(gathered)
    return gathered
