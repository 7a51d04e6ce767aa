"""gemmgen devices"""

from dataclasses import asdict
from pathlib import Path

import click

from gemmgen.choice.catalogue import Catalogue
from gemmgen.cli.output import json_option, print_json, print_table
from gemmgen.cli.what import db_option
from gemmgen.codegen.profile import FAMILIES
from gemmgen.device import discovery
from gemmgen.device.drivers import how_to_get_a_driver
from gemmgen.device.limits import Learned
from gemmgen.device.record import Device
from gemmgen.errors import DeviceError


@click.command()
@db_option
@json_option
def devices(db: Path | None, as_json: bool) -> None:
    """List the attached devices, with reported and learned limits."""
    found = {device: _learned(device, db) for device in discovery.devices()}
    if not found:
        raise DeviceError(how_to_get_a_driver())
    if as_json:
        print_json(
            asdict(device) | {"learned": {name: asdict(x) for name, x in learned.items()}}
            for device, learned in found.items()
        )
    else:
        headers = "index,device,type,units,work-items,local,memory,float64,driver"
        print_table(headers, map(_row, found, found.values()))


def _learned(device: Device, db: Path | None) -> dict[str, Learned]:
    catalogue = Catalogue.read(device, db)
    return {name: x for name in FAMILIES if (x := catalogue.learned(name)) != Learned()}


def _row(device: Device, learned: dict[str, Learned]) -> list[object]:
    limits = device.limits

    def beside_learned(field: str, unit: str = "") -> str:
        values = [value for each in learned.values() if (value := getattr(each, field))]
        reported = f"{getattr(limits, field)}{unit}"
        return f"{reported} reported, {min(values)}{unit} learned" if values else reported

    return [
        device.index,
        device,
        limits.kind,
        limits.compute_units,
        beside_learned("work_items"),
        beside_learned("local_bytes", " B"),
        f"{limits.global_bytes / 2**30:.1f} GiB",
        "yes" if limits.float64 else "no",
        device.driver,
    ]
