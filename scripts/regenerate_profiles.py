"""Tune one device on a grid of shapes, and replace its rows in the packaged profiles.db."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

import gemmgen
from gemmgen.device.record import Device
from gemmgen.device.selection import select
from gemmgen.store import shipping
from gemmgen.store.files import PACKAGED

ALL_LAYOUTS = ("NN", "NT", "TN", "TT")
USUAL_LAYOUTS = ("NN", "NT")


class Step(NamedTuple):
    seconds: float
    shapes: list[str] | None
    layouts: tuple[str, ...] = USUAL_LAYOUTS
    dtype: str = "float32"
    precision: str = "full"
    family: str | None = None


def grid(rows: list[int], columns_and_depths: list[tuple[int, int]]) -> list[str]:
    return [f"{m}x{n}x{k}" for m, (n, k) in itertools.product(rows, columns_and_depths)]


def gpu_steps() -> Iterator[Step]:
    """A few shapes get a real search; then the grid picks among the profiles that those found."""
    weights = [(768, 768), (1280, 3584), (3584, 1280), (5120, 5120), (14336, 3584)]
    thin = grid([32, 1, 4, 8, 16, 64, 128], weights)
    thin += ["10240x16x2304", "10240x48x2304", "10240x192x2304", "64x64x131072", "4x768x131072"]
    wide = ["1280", "2048", "3072", *grid([384, 1280, 5120], weights[:4]), "10240x384x2304"]
    wide += ["3584x3584x96", "1024", "768", "1025"]
    small = ["64", "160", "256", "512", "3072:16", "3072:32", "768:64", "192:128", "48:256"]
    large = ["4096", "8192"]

    anchors = ["1x5120x5120", "16x5120x5120", "32x5120x5120", "64x3584x1280", "3072:32"]
    yield Step(36, anchors, family="blocked")
    yield Step(72, thin + wide + small, family="blocked")
    yield Step(14, ["4096", "4097"], ALL_LAYOUTS, family="blocked")
    for precision in ("full", "high", "tf32"):
        yield Step(14, large, ALL_LAYOUTS, precision=precision, family="hopper")
    yield Step(22, [*wide, *grid([64, 128], weights[2:]), "4097"], family="hopper")
    for precision in ("high", "tf32"):
        yield Step(4, ["1024", "2048"], ("NN",), precision=precision, family="hopper")

    yield Step(16, large, ALL_LAYOUTS, "float16", family="hopper")
    yield Step(
        40, [*wide, *thin[20:], *thin[:5], *small[5:], "4097"], dtype="float16", family="hopper"
    )
    yield Step(46, [*thin, *small, "1024", "4096"], dtype="float16", family="mma")
    yield Step(6, ["4096", "512", "16x5120x5120"], ("NN",), "float16", family="blocked")

    yield Step(14, ["4096"], ALL_LAYOUTS, "float64", family="mma")
    yield Step(12, ["1024", "2048", *small[:4], *thin[3:35:5]], ("NN",), "float64", family="mma")
    yield Step(8, ["4096", "512", "1x5120x5120"], ("NN",), "float64", family="blocked")


def cpu_steps() -> Iterator[Step]:
    weights = [(768, 768), (3584, 1280), (1280, 3584)]
    shapes = ["512", "160", "48", *grid([1, 4, 16, 32, 64, 160], weights)]
    shapes += ["5120x40x1280", "2560x2560x96", "4x768x65536"]
    yield Step(40, ["1024", "2048"], ALL_LAYOUTS)
    yield Step(30, ["16x3584x1280", "64x3584x1280", "4x3584x1280"])
    yield Step(50, shapes)
    yield Step(40, ["1024", "2048"], ALL_LAYOUTS, "float64")
    yield Step(20, ["160", *grid([1, 16, 64], weights[1:2])], dtype="float64")


def steps(device: Device) -> Iterator[Step]:
    if not device.attached:
        return iter([Step(30, None, ())])
    return cpu_steps() if device.limits.kind == "cpu" else gpu_steps()


@click.command(help=__doc__)
@click.option("--device", "name", help="As for gemmgen tune. RV710 gives the starting point.")
@click.option("--work", required=True, type=click.Path(path_type=Path), help="Keeps the trials.")
@click.option("--patience", default=1.0, help="Multiplies every budget; 0 only exports.")
def main(name: str | None, work: Path, patience: float) -> None:
    device = select(name, absent_too=True)
    for step in steps(device) if patience else ():
        winners = gemmgen.tune(
            device,
            shapes=step.shapes,
            dtype=step.dtype,
            layout=step.layouts,
            precision=step.precision,
            family=step.family,
            budget=step.seconds * patience,
            db=work,
        )
        click.echo(f"{len(winners)} winners: {step.dtype} {step.precision} {step.family or ''}")
    packaged = shipping.sound_contents(PACKAGED)
    others = shipping.only(packaged, set(packaged.limits) - {device.identity})
    fresh = shipping.only(shipping.sound_contents(work.absolute()), {device.identity})
    shipping.export([others, fresh], PACKAGED.resolve())


if __name__ == "__main__":
    main()
