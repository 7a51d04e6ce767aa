"""One self-contained page about a database."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from gemmgen.codegen.rendering import render_file
from gemmgen.device.identity import Identity, printable
from gemmgen.device.limits import Learned, Limits
from gemmgen.errors import OptionError
from gemmgen.exports.checksums import HTML_COMMENT, require_replaceable, with_checksum
from gemmgen.problem.shapes import Problem
from gemmgen.store.reader import read, read_trials
from gemmgen.store.records import (
    PASSED,
    REFUSED,
    ROW_ERRORS,
    Trial,
    Winner,
    parse_identity,
    parse_problem,
    parse_trial,
)

_SEARCHES_SHOWN = 6
_LEAST_TRIALS = 12  # Fewer say nothing about which parameter matters.

Searches = dict[tuple[Problem, str], list[Trial]]


@dataclass(frozen=True)
class Course:
    """The speed of each trial of one search in turn, and of the best so far."""

    title: str
    speeds: list[float]

    @property
    def best(self) -> list[float]:
        return list(itertools.accumulate(self.speeds, max))


@dataclass(frozen=True)
class Rejection:
    cause: str
    count: int
    example: str


@dataclass(frozen=True)
class Section:
    device: Identity
    limits: Limits
    learned: list[tuple[str, str, Learned]]  # With the driver and the family.
    winners: dict[str, list[Winner]]  # By dtype.
    courses: list[Course]
    influences: dict[str, list[tuple[str, float]]]  # By family.
    rejections: list[Rejection]
    trials: int


def write_report(database: Path, out: Path) -> None:
    contents = read(database)
    searches: dict[Identity, Searches] = defaultdict(lambda: defaultdict(list))
    for row in read_trials(database):
        with suppress(*ROW_ERRORS):
            trial = parse_trial(row)
            searches[parse_identity(row)][parse_problem(row), trial.profile.family].append(trial)
    sections = [
        Section(
            device=device,
            limits=limits,
            learned=[(*key[1:], x) for key, x in contents.learned.items() if key[0] == device],
            winners=_by_dtype([x for x in contents.winners if x.device == device]),
            courses=_courses(searches[device]),
            influences=_influences(searches[device]),
            rejections=_rejections(searches[device]),
            trials=sum(map(len, searches[device].values())),
        )
        for device, limits in sorted(contents.limits.items())
    ]
    page = printable(
        render_file("export/report.html.j2", sections=sections, faults=contents.faults)
    )
    try:
        require_replaceable(out, HTML_COMMENT)
        out.write_text(with_checksum(page, HTML_COMMENT), encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write {out}: {error.strerror}") from None


def _by_dtype(winners: list[Winner]) -> dict[str, list[Winner]]:
    groups = defaultdict(list)
    for winner in sorted(winners, key=lambda x: (-x.problem.flops, str(x.problem), x.seconds or 0)):
        groups[winner.problem.element.name].append(winner)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _courses(searches: Searches) -> list[Course]:
    courses = [
        Course(
            f"{problem}, {family}", [problem.flops / x.seconds / 1e9 for x in trials if x.seconds]
        )
        for (problem, family), trials in searches.items()
    ]
    courses.sort(key=lambda course: -len(course.speeds))
    return [course for course in courses[:_SEARCHES_SHOWN] if len(course.speeds) > 1]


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


def _rejections(searches: Searches) -> list[Rejection]:
    counts: Counter[str] = Counter()
    examples = {}
    for trial in itertools.chain.from_iterable(searches.values()):
        if trial.outcome != PASSED:
            rule = f" by the rule: {trial.detail.partition(':')[0]}" * (trial.outcome == REFUSED)
            counts[trial.outcome + rule] += 1
            examples[trial.outcome + rule] = trial.detail
    return [Rejection(cause, count, examples[cause]) for cause, count in counts.most_common()]
