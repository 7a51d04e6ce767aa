"""One self-contained page about a database."""

import itertools
import math
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from gemmgen.codegen.rendering import render_file
from gemmgen.device.identity import Identity, printable
from gemmgen.exports.checksums import write_files
from gemmgen.problem.shapes import Problem
from gemmgen.store import records
from gemmgen.store.reader import read, read_trials
from gemmgen.store.records import PASSED, REFUSED, Trial, Winner

_SEARCHES_SHOWN = 6
_LEAST_TRIALS = 12  # A shorter search cannot show which parameter matters.

Searches = dict[tuple[Problem, str], list[Trial]]


def write_report(database: Path, out: Path) -> None:
    contents = read(database)
    searches: dict[Identity, Searches] = defaultdict(lambda: defaultdict(list))
    for row in read_trials(database):
        with suppress(*records.ROW_ERRORS):
            trial, problem = records.parse_trial(row), records.parse_problem(row)
            searches[records.parse_identity(row)][problem, trial.profile.family].append(trial)
    sections = [
        {
            "device": device,
            "limits": limits,
            "learned": [(*key[1:], x) for key, x in contents.learned.items() if key[0] == device],
            "winners": _by_dtype([x for x in contents.winners if x.device == device]),
            "courses": _courses(searches[device]),
            "influences": _influences(searches[device]),
            "rejections": _rejections(searches[device]),
            "trials": sum(map(len, searches[device].values())),
        }
        for device, limits in sorted(contents.limits.items())
    ]
    page = render_file("export/report.html.j2", sections=sections, faults=contents.faults)
    write_files({out: printable(page)}, "<!-- {} -->")


def _by_dtype(winners: list[Winner]) -> dict[str, list[Winner]]:
    groups = defaultdict(list)
    for winner in sorted(winners, key=lambda x: (-x.problem.flops, str(x.problem), x.seconds or 0)):
        groups[winner.problem.element.name].append(winner)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _courses(searches: Searches) -> list[tuple[str, list[float], list[float]]]:
    """The longest searches: a title, each trial's GFLOP/s in turn, and the best so far."""
    courses = []
    for (problem, family), trials in searches.items():
        speeds = [problem.flops / x.seconds / 1e9 for x in trials if x.seconds]
        if len(speeds) > 1:
            courses.append((f"{problem}, {family}", speeds, [*itertools.accumulate(speeds, max)]))
    return sorted(courses, key=lambda course: -len(course[1]))[:_SEARCHES_SHOWN]


def _influences(searches: Searches) -> dict[str, list[tuple[str, float]]]:
    """For each field, the share of the variance in log time that its value alone explains."""
    shares: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (_, family), trials in searches.items():
        timed = [(x.profile, math.log(x.seconds)) for x in trials if x.seconds]
        if len(timed) < _LEAST_TRIALS or not (total := statistics.variance(t for _, t in timed)):
            continue
        for field in fields(timed[0][0]):
            groups = defaultdict(list)
            for profile, time in timed:
                groups[getattr(profile, field.name)].append(time)
            within = sum(statistics.pvariance(each) * len(each) for each in groups.values())
            # Counting degrees of freedom keeps a field with many values from explaining noise.
            left = within / max(len(timed) - len(groups), 1) / total
            shares[family][field.name].append(max(1 - left, 0))
    return {
        family: sorted(
            ((name, statistics.fmean(each)) for name, each in by_field.items()), key=lambda x: -x[1]
        )
        for family, by_field in shares.items()
    }


def _rejections(searches: Searches) -> list[tuple[str, list[str]]]:
    """Each cause with its trials' details, the commonest first."""
    details = defaultdict(list)
    for trial in itertools.chain.from_iterable(searches.values()):
        if trial.outcome != PASSED:
            rule = f" by the rule: {trial.detail.partition(':')[0]}" * (trial.outcome == REFUSED)
            details[trial.outcome + rule].append(trial.detail)
    return sorted(details.items(), key=lambda cause: -len(cause[1]))
