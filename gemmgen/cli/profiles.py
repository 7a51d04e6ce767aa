"""gemmgen check and gemmgen emit"""

import math
from dataclasses import replace

import click

from gemmgen.choice.catalogue import Catalogue
from gemmgen.cli.output import json_option, print_json
from gemmgen.cli.what import What, what_options
from gemmgen.codegen.profile import Profile
from gemmgen.codegen.rules import refusals
from gemmgen.codegen.scheduling import make_schedule, ways_to_run
from gemmgen.problem.strides import job_of
from gemmgen.runtime.ladder import Ladder


@click.command()
@click.argument("text", metavar="PROFILE")
@what_options
@json_option
def check(text: str, what: What, as_json: bool) -> None:
    """Check a profile against a device's limits. Exits with 1 and every reason if it fails."""
    profile = Profile.parse(text)
    device, problems = what.resolve()
    problems = (
        problems if what.has_shapes else [x for x in problems if x.shape == problems[0].shape]
    )
    problems = [problem.real for problem in problems]
    limits = Catalogue(device, what.db).limits(profile.family)
    reasons = list(dict.fromkeys(r for x in problems for r in refusals(profile, x, limits)))
    items = math.prod(profile.local_size)
    local_bytes = max(profile.local_bytes(problem.element) for problem in problems)
    if as_json:
        needs = {"work_items": items, "block": profile.block, "local_bytes": local_bytes}
        verdict = {"valid": not reasons, "refusals": [vars(reason) for reason in reasons]}
        print_json({"profile": str(profile), **needs, **verdict})
    else:
        block = "x".join(map(str, profile.block))
        click.echo(f"{profile}\n{items} work-items, a {block} block, {local_bytes} local bytes")
        click.echo(f"{'refused' if reasons else 'valid'} on {device}")
        for reason in reasons:
            click.echo(f"  {reason}")
    if reasons:
        raise SystemExit(1)


@click.command()
@click.argument("text", metavar="[PROFILE]", required=False)
@what_options
def emit(text: str | None, what: What) -> None:
    """Print the OpenCL C of a profile, or of what matmul would choose."""
    device, problems = what.resolve()
    if what.has_shapes and len(problems) > 1:
        raise click.UsageError("emit takes one shape, one dtype and one layout")
    catalogue = Catalogue(device, what.db)
    job = job_of(problems[0], device.limits.kind)
    forced = None if text is None else Profile.parse(text)
    profile = Ladder(catalogue, what.family, forced).first(job.problem).profile
    fallback = Ladder(catalogue).first(replace(job.problem, precision="fma")).profile
    job = next(ways_to_run(profile, job))
    schedule = make_schedule(profile, job, catalogue.limits(profile.family), fallback=fallback)
    click.echo(schedule.source, nl=False)
