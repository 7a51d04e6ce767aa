"""gemmgen bench and gemmgen verify"""

from contextlib import closing

import click

from gemmgen.choice.catalogue import Catalogue
from gemmgen.cli.output import json_option, notice, print_json, print_table, speed, winner_json
from gemmgen.cli.what import What, what_options
from gemmgen.codegen.rules import require_valid
from gemmgen.device.identity import printable
from gemmgen.device.selection import select, strongest
from gemmgen.driver.worker import Worker
from gemmgen.errors import GemmgenError
from gemmgen.store.records import Winner, target_columns
from gemmgen.tuning.bench import Bench, time_matmul
from gemmgen.tuning.targets import require_fit

_VERIFY_SECONDS = 60


@click.command()
@what_options
@json_option
def bench(what: What, as_json: bool) -> None:
    """Time what matmul would run on device arrays, and check its result."""
    device, problems = what.resolve()
    select(device)  # Refuses a device that is not attached.
    for problem in problems:
        require_fit(device, problem)
    results = [(x, *time_matmul(device, x, what.family, what.db)) for x in problems]
    if as_json:
        print_json(
            target_columns(problem, choice.profile.family)
            | {"profile": str(choice.profile), "origin": choice.origin, "seconds": seconds}
            | {"gflops": problem.flops / seconds / 1e9}
            for problem, choice, seconds in results
        )
    else:
        notice(f"On {device}")
        rows = (
            (problem, f"{seconds * 1e3:.3f}", speed(problem, seconds), x.origin, x.profile)
            for problem, x, seconds in results
        )
        print_table("problem,ms,GFLOP/s,origin,profile", rows)


@click.command()
@what_options
@json_option
def verify(what: What, as_json: bool) -> None:
    """Check the device's stored winners again. Exits with 1 if any fails."""
    device = select(what.device, absent_too=True)
    catalogue = Catalogue.read(device, what.db)
    winners = what.among(catalogue.own_winners())
    attached = device if device.attached else strongest()
    notice(f"Checking {len(winners)} stored winners of {device} on {attached}")
    with closing(Worker(Bench, attached, what.db)) as worker:
        results = [(x, _fault(worker, catalogue, x)) for x in winners]
    if as_json:
        print_json(winner_json(x) | {"ok": not fault, "fault": fault} for x, fault in results)
    else:
        rows = ((x.problem, fault or "ok", x.profile) for x, fault in results)
        print_table("problem,result,profile", rows)
    if any(fault for _, fault in results):
        notice("Run `gemmgen tune` on those shapes to replace the winners that failed.")
        raise SystemExit(1)


def _fault(worker: Worker, catalogue: Catalogue, winner: Winner) -> str | None:
    try:
        require_valid(winner.profile, winner.problem.kind, catalogue.limits(winner.profile.family))
        worker.call(Bench.remember, winner.profile, winner.problem, timeout=_VERIFY_SECONDS)
    except GemmgenError as error:
        return printable(str(error))
    return None
