"""A tuning run from start to end."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from gemmgen.device.record import Device
from gemmgen.device.selection import strongest
from gemmgen.errors import TuningError
from gemmgen.problem.shapes import Problem
from gemmgen.runtime.api import forget_calls
from gemmgen.store.files import PathSpec, file_to_write
from gemmgen.tuning.absent import choose_unmeasured
from gemmgen.tuning.budget import Budget
from gemmgen.tuning.contest import Contest
from gemmgen.tuning.progress import Outcome, Progress
from gemmgen.tuning.run import Run
from gemmgen.tuning.search import open_storage
from gemmgen.tuning.targets import Target, targets_for


def tune_device(
    device: Device,
    problems: Sequence[Problem],
    family: str | None,
    budget: Budget,
    db: PathSpec,
    progress: Progress,
    storage: str | None = None,
) -> list[Outcome]:
    if len(problems) > (most := budget.most_problems):
        progress.notice(f"The budget is too short for more than the first {most:,} problems.")
    targets = targets_for(device, problems[:most], family)
    runner = device if device.attached else strongest(problems[0].element)
    if not device.attached:
        progress.notice(
            f"{device} is not attached. Searching within its known limits and verifying on "
            f"{runner}; nothing is timed, and the result is an unmeasured starting point."
        )
    shared = open_storage(storage)
    try:
        with Run(device, runner, file_to_write(db), targets, budget, progress, shared) as run:
            for target in targets:  # Refuse now a row that we would refuse to overwrite later.
                run.writer.winner(device.identity, target.problem, target.family.family)
            run.start_workers()
            if device.attached:
                run.learn_work_items()
            outcomes = _work_through(run, targets)
    finally:
        forget_calls()
    if not outcomes:
        counts = ", ".join(f"{count} {cause}" for cause, count in run.failures.most_common())
        example = f"\nOne of them: {run.last_failure}" if run.last_failure else ""
        raise TuningError(f"no candidate worked on {runner} ({counts or 'none ran'}).{example}")
    return outcomes


def _work_through(run: Run, targets: list[Target]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    weight_left = math.fsum(target.weight for target in targets)
    for position, target in enumerate(targets):
        if time.monotonic() + 2 * run.typical_build > run.hard_end - 2 and position:
            left = len(targets) - position
            run.progress.notice(f"The budget ran out before {left} of {len(targets)} targets.")
            break
        if outcome := _tune_target(run, target, target.weight / weight_left):
            outcomes.append(outcome)
            run.progress.finished(outcome)
        weight_left -= target.weight
    return outcomes


def _tune_target(run: Run, target: Target, share: float) -> Outcome | None:
    """Takes `share` of the time that is left, and as much again for each reserve that it needs."""
    now = time.monotonic()
    deadline = now + share * max(run.end - now, 0)
    if run.device.attached:
        outcome = Contest(run, target, deadline).play()
    else:
        outcome = choose_unmeasured(run, target, deadline)
    if outcome:
        return outcome
    run.progress.notice(f"Nothing was stored for {target}.")
    if not target.reserves or time.monotonic() > run.hard_end:
        return None
    reserve = replace(target, family=target.reserves[0], reserves=target.reserves[1:])
    return _tune_target(run, reserve, share)
