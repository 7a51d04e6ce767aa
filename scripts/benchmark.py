"""Time gemmgen beside CLBlast, cuBLAS and NumPy, whichever are present, taking turns in one run."""

import statistics
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import benchmark_shapes
import click
import numpy as np
import peers
import pyopencl as cl
from peers import CLBlast, Entrant, Host, last

import gemmgen
from gemmgen.cli.output import notice
from gemmgen.cli.what import What, what_options
from gemmgen.codegen.profile import FAMILIES
from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import Problem
from gemmgen.timing import repeats_for, sample
from gemmgen.verify import reference

PEERS = ("clblast", "cublas", "numpy")
SAMPLE_SECONDS = 0.01
CPU_SAMPLE_SECONDS = 0.05  # A CPU's clock takes a while to rise after its rest.
POOL = 16_777_259  # Operands repeat this many random values; a prime.
# Each entrant starts from rest. On a CPU, idle threads spin for a while at the next one's cost;
# a GPU that has hit its power limit keeps its clock low for a while.
CPU_REST_SECONDS, GPU_REST_SECONDS = 0.15, 0.06
HOT_FLOPS = 2e10


@click.command(help=__doc__)
@what_options
@click.option(
    "--peer", "wanted", multiple=True, type=click.Choice([*PEERS, "none"]), help="Only these."
)
@click.option(
    "--clblast-parameters", type=click.Path(exists=True, path_type=Path), help="Also tuned."
)
@click.option("--also", type=click.Choice(sorted(FAMILIES)), help="Time this family alone too.")
@click.option("--host", is_flag=True, help="NumPy arrays in and out, instead of device arrays.")
@click.option("--plan", "use_plan", is_flag=True, help="Call a plan instead of matmul.")
@click.option("--rounds", default=7, show_default=True, help="The median of these is reported.")
@click.option("--most-gflop", default=float("inf"), help="Skip larger products.")
@click.option("--least-side", default=1, help="Skip products with a smaller m or n.")
@click.option(
    "--new-shapes", "most_side", default=0, help="Instead, loop over new shapes up to this side."
)
@click.option("--more-winners", default=0, help="For --new-shapes: add this many to the database.")
def main(
    what: What,
    wanted: tuple[str, ...],
    clblast_parameters: Path | None,
    also: str | None,
    host: bool,
    use_plan: bool,
    rounds: int,
    most_gflop: float,
    least_side: int,
    most_side: int,
    more_winners: int,
) -> None:
    device, problems = what.resolve()
    if most_side:
        with tempfile.TemporaryDirectory() as folder:
            return benchmark_shapes.report(device, most_side, more_winners, Path(folder))
    queue, on_cpu = gemmgen.queue(device), device.limits.kind == "cpu"
    present = {
        "clblast": CLBlast.is_installed(),
        "cublas": not on_cpu and peers.has_cublas(),
        "numpy": on_cpu or "numpy" in wanted,
    }
    names = [name for name in PEERS if present[name] and name in (wanted or PEERS)]
    ours = {"gemmgen": what.family} | ({also: also} if also else {})
    notice(f"{device}, driver {device.driver}. GFLOP/s, and our speed over each peer's.")
    widths = dict.fromkeys(ours, 10) | dict.fromkeys(names, 10 + 8 * len(ours))
    click.echo(f"{'problem':38}" + "".join(f"{name:>{width}}" for name, width in widths.items()))
    ratios: dict[tuple[str, str], list[float]] = {(own, name): [] for own in ours for name in names}
    for problem in problems:
        if problem.flops > most_gflop * 1e9 or min(problem.shape.m, problem.shape.n) < least_side:
            continue
        a, b = operands(problem)
        x, y = peers.upload(a, queue), peers.upload(b, queue)
        field = {}
        for own, family in ours.items():
            options: dict[str, Any] = {
                "precision": problem.precision,
                "family": family,
                "db": what.db,
            }
            field[own] = (
                peers.on_host(partial(gemmgen.matmul, a, b, device=queue, **options))
                if host
                else peers.gemmgen_entrant(x, y, use_plan, **options)
            )
        if "clblast" in names and CLBlast.supports(problem):
            for parameters in {None, clblast_parameters}:
                field[f"clblast {parameters}"] = clblast(queue, parameters).entrant(x, y, problem)
        if "cublas" in names:
            field["cublas"] = peers.cublas_entrant(a, b, problem.precision == "tf32", host)
        if "numpy" in names and problem.element.size >= 4:
            field["numpy"] = peers.on_host(partial(np.matmul, a, b))
        rest = CPU_REST_SECONDS if on_cpu else GPU_REST_SECONDS * (problem.flops > HOT_FLOPS)
        click.echo(row(problem, race(field, problem, a, b, rounds, rest), widths, ratios))
    for (own, name), each in ratios.items():
        if len(each) > 1:
            mean = statistics.geometric_mean(each)
            click.echo(f"{own} over {name}: geometric mean {mean:.2f}x, worst {min(each):.2f}x")


def row(
    problem: Problem,
    seconds: dict[str, float],
    widths: dict[str, int],
    ratios: dict[tuple[str, str], list[float]],
) -> str:
    """One line of the table. Its ratios are added to `ratios`."""
    line = f"{problem!s:38}"
    for name, width in widths.items():
        best = min((s for who, s in seconds.items() if who.split()[0] == name), default=None)
        cell = f"{problem.flops / best / 1e9:.1f}" if best else ""
        for (own, peer), each in ratios.items():
            if best and peer == name:
                each.append(best / seconds[own])
                cell += f"{each[-1]:7.2f}x"
        line += cell.rjust(width)
    return line


@cache
def pool(element: Element) -> Host:
    values = np.random.default_rng(0).standard_normal(POOL, np.float32)
    return (values + 1j * values[::-1] if element.is_complex else values).astype(element.dtype)


def operands(problem: Problem) -> tuple[Host, Host]:
    shape = problem.shape
    batch = (shape.batch,) * (shape.batch > 1)

    def matrix(rows: int, columns: int, order: str, start: int) -> Host:
        if order == "T":
            return matrix(columns, rows, "N", start).mT
        values = pool(problem.element)[start : start + shape.batch * rows * columns]
        return np.resize(values, (*batch, rows, columns))

    a, b = tuple(problem.layout)
    return matrix(shape.m, shape.k, a, 0), matrix(shape.k, shape.n, b, 1_000_002)


@cache
def clblast(queue: cl.CommandQueue, parameters: Path | None) -> CLBlast:
    return CLBlast(queue, parameters)


def race(
    field: dict[str, Entrant], problem: Problem, a: Host, b: Host, rounds: int, rest: float
) -> dict[str, float]:
    repeats, length = {}, CPU_SAMPLE_SECONDS if rest == CPU_REST_SECONDS else SAMPLE_SECONDS
    for name, entrant in field.items():
        sample(entrant.run, entrant.wait)
        require_right(name, entrant, problem, a, b)
        repeats[name] = repeats_for(sample(entrant.run, entrant.wait), length)
    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(rounds):
        for name, entrant in field.items():
            time.sleep(rest)
            sample(entrant.run, entrant.wait)
            times[name].append(sample(entrant.run, entrant.wait, repeats[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def require_right(name: str, entrant: Entrant, problem: Problem, a: Host, b: Host) -> None:
    shape = problem.shape
    rows, columns = (np.linspace(0, side - 1, 16).astype(int) for side in (shape.m, shape.n))
    left, right = (reference.widened(x) for x in (last(a)[rows], last(b)[:, columns]))
    error = reference.relative_error(problem.element, problem.precision, shape.k)
    if name == "cublas" and problem.element.size == 2:
        error += 2**-10  # It may add its partial sums in 16 bits.
    found = entrant.rows(rows)[:, columns]
    if reference.mismatches(found, left @ right, error * (np.abs(left) @ np.abs(right))).any():
        raise click.ClickException(f"{name} is wrong on {problem}")


if __name__ == "__main__":
    main()
