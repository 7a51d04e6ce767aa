"""gemmgen tune"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import click
import rich.progress
from rich.console import Console

from gemmgen.cli.output import json_option, notice, print_json, print_table, speed, winner_json
from gemmgen.cli.what import What, what_options
from gemmgen.store.files import file_to_write
from gemmgen.store.records import Trial
from gemmgen.tuning.api import DEFAULT_BUDGET, each_device
from gemmgen.tuning.budget import Budget
from gemmgen.tuning.progress import Outcome, Progress
from gemmgen.tuning.targets import Target

_INTERRUPTED = 130


@click.command()
@what_options
@click.option(
    "--budget", type=float, default=DEFAULT_BUDGET, show_default=True, help="Seconds in all."
)
@click.option("--storage", metavar="URL", help="An Optuna storage to share with other tuners.")
@json_option
def tune(what: What, budget: float, storage: str | None, as_json: bool) -> None:
    """Search for the fastest kernels and store them. --device all tunes each distinct device."""
    from gemmgen.tuning.tuner import tune_device  # Optuna is slow to load.

    specs = each_device(what.device)
    work = [
        (*replace(what, device=spec).resolve(share.enough_problems), share)
        for spec, share in zip(specs, Budget.shares(budget, len(specs)), strict=True)
    ]
    path = file_to_write(what.db)
    outcomes: list[Outcome] = []
    try:
        for device, problems, share in work:
            with _display(share.seconds) as display:
                outcomes += tune_device(
                    device, problems, what.family, share, what.db, display, storage
                )
            notice(f"Stored for {device} in {path}")
    except KeyboardInterrupt:
        notice(f"Interrupted. Every trial is kept in {path}; the same command resumes.")
        raise SystemExit(_INTERRUPTED) from None
    if as_json:
        print_json(
            [
                winner_json(x.winner) | {"seconds_before": x.before, "baseline": x.baseline}
                for x in outcomes
            ]
        )
    else:
        speeds = ("GFLOP/s before", "after", "gain", "over")
        headers = ("device", "problem", "trials", *speeds, "profile")
        print_table(headers, map(_row, outcomes))


def _row(outcome: Outcome) -> list[object]:
    winner, before = outcome.winner, outcome.before
    flops = winner.problem.shape.flops
    gain = f"{before / winner.seconds:.2f}x" if before and winner.seconds else "-"
    after = speed(flops, winner.seconds, "unmeasured")
    speeds = (
        speed(flops, before),
        after,
        gain,
        f"{outcome.baseline} before this run" if before else "-",
    )
    return [winner.device, winner.problem, outcome.trials, *speeds, winner.profile]


class _Display(Progress):
    """A bar on a terminal; elsewhere a line for each target and each new leader."""

    def __init__(self, bar: rich.progress.Progress, budget: float) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=budget)
        self._start = time.monotonic()
        self._trials = 0
        self._best: float | None = None

    def notice(self, message: str) -> None:
        self._bar.console.print(message, markup=False, highlight=False, soft_wrap=True)

    def started(self, target: Target) -> None:
        self._trials, self._best = 0, None
        self._show(f"{target}: starting", news=True)

    def tried(self, target: Target, trial: Trial) -> None:
        self._trials += 1
        leads = bool(trial.seconds and (not self._best or trial.seconds < self._best))
        self._best = trial.seconds if leads else self._best
        best = f", best {speed(target.problem.shape.flops, self._best)} GFLOP/s"
        self._show(f"{target}: {self._trials} tried{best if self._best else ''}", leads)

    def _show(self, text: str, news: bool) -> None:
        self._bar.update(self._task, description=text, completed=time.monotonic() - self._start)
        if news and self._bar.disable:
            self.notice(text)


@contextmanager
def _display(budget: float) -> Iterator[_Display]:
    console = Console(stderr=True)
    columns = (
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    with rich.progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,  # Drawing takes time from the CPU that may be the device.
        disable=not console.is_terminal,
    ) as bar:
        yield _Display(bar, budget)
