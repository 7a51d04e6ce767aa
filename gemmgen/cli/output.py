"""Tables, JSON and notices. Text from drivers and files is never read as markup."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gemmgen.device.identity import printable
from gemmgen.problem.shapes import Problem
from gemmgen.store.records import Winner, target_columns

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def notice(message: str) -> None:
    click.echo(printable(message), err=True)


def print_json(value: object) -> None:
    """A generator is printed as a list."""
    click.echo(json.dumps(value, indent=2, default=list))


def print_table(headers: str, rows: Iterable[Sequence[object]]) -> None:
    """`headers` are separated by commas."""
    table = Table(box=None, pad_edge=False)
    for header in headers.split(","):
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # In a pipe, a row stays one line.
    console.print(table)


def speed(problem: Problem, seconds: float | None, otherwise: str = "-") -> str:
    return f"{problem.flops / seconds / 1e9:,.1f}" if seconds else otherwise


def winner_json(winner: Winner) -> dict[str, Any]:
    return {
        "device": winner.device.name,
        "platform": winner.device.platform,
        **target_columns(winner.problem, winner.profile.family),
        "profile": str(winner.profile),
        "measured": winner.measured,
        "seconds": winner.seconds,
        "gflops": winner.gflops,
        "driver": winner.driver,
        "generator": winner.generator,
    }
