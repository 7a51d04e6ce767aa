"""gemmgen export and gemmgen report"""

from pathlib import Path

import click

from gemmgen.cli.output import notice
from gemmgen.cli.what import What, db_option, what_options
from gemmgen.codegen.profile import FAMILIES
from gemmgen.codegen.rules import refusals
from gemmgen.device.identity import Identity
from gemmgen.device.limits import Limits
from gemmgen.device.selection import select
from gemmgen.errors import DatabaseError, DeviceError, OptionError
from gemmgen.exports.c_sources import write_c_sources
from gemmgen.exports.report import write_report
from gemmgen.problem.formats import FLOAT32, FLOAT64
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.store import shipping
from gemmgen.store.files import files_to_read
from gemmgen.store.reader import Contents

ELEMENTS = (FLOAT32, FLOAT64)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@what_options
def export(folder: Path, what: What) -> None:
    """Write a device's portable kernels as C sources, for apps without Python."""
    _require_exportable(what)
    paths = files_to_read(what.db)[:1] if what.db else files_to_read(None)
    files = [shipping.sound_contents(path) for path in paths]
    device = _stored_device(files, what)
    found = {
        (winner.problem, winner.profile.family): winner
        for file in reversed(files)
        for winner in what.among(file.winners)
        if winner.device == device
        and winner.profile.portable
        and winner.problem.element in ELEMENTS
        and winner.problem.shape.batch == 1
    }
    if not found:
        if known := [file.limits[device] for file in files if device in file.limits]:
            _require_tunable(what, device, known[0])
        raise DatabaseError(
            f"no portable, unbatched float32 or float64 winner of {device} matches; "
            "run `gemmgen tune` on it with the same options"
        )
    count = write_c_sources(folder, list(found.values()))
    notice(f"Wrote gemmgen.h, example.c and {count} kernels for {device} to {folder}")


@click.command()
@click.argument("out", metavar="OUT.html", type=click.Path(dir_okay=False, path_type=Path))
@db_option
def report(out: Path, db: Path | None) -> None:
    """Write one page on the limits, speeds and searches in a database."""
    source = files_to_read(db)[0]
    write_report(source, out)
    notice(f"Wrote {out} from {source}")


def _require_exportable(what: What) -> None:
    """Refuse the options that select winners which the header cannot hold."""
    for element in what.elements:
        if element not in ELEMENTS:
            raise OptionError(f"the C export has only float32 and float64, not {element}")
    if what.family and not FAMILIES[what.family].portable:
        portable = " and ".join(sorted(name for name, x in FAMILIES.items() if x.portable))
        raise OptionError(f"the C export has only the {portable} families, not {what.family}")
    if (shapes := what.stored_shapes) and all(shape.batch > 1 for shape in shapes):
        raise OptionError("the C export has no batches; give shapes without one")


def _require_tunable(what: What, device: Identity, limits: Limits) -> None:
    """Refuse the options for which tuning this device could store nothing."""
    family = FAMILIES[what.family or "blocked"]
    for element in what.elements or [FLOAT32]:
        kind = Problem(Shape(64, 64, 64), element).kind
        if all(refusals(x, kind, limits) for x in family.defaults(kind, limits)):
            reasons = "; ".join(map(str, refusals(family(), kind, limits)))
            raise DeviceError(f"{device} runs no {family.family} kernel in {element}: {reasons}")


def _stored_device(files: list[Contents], what: What) -> Identity:
    """Looks the device up among those that have winners, so it need not be attached."""
    name = what.device
    if isinstance(name, str) and not (name.isdecimal() and len(name) < 3):
        matches = shipping.stored_devices(files, name)
    else:
        matches = shipping.stored_devices(files, "")
        if name is not None or len(matches) > 1:
            return select(name).identity
    if len(matches) > 1:
        choices = "".join(f"\n  {device}" for device in matches)
        raise DeviceError(f"{name!r} matches several stored devices. Choose one:{choices}")
    return matches[0]
