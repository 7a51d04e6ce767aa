"""Lists of products as CSV files."""

import csv
import io
import itertools
import operator
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from gemmgen.errors import GemmgenError, OptionError, ShapeError
from gemmgen.problem.formats import Element, float_element
from gemmgen.problem.shapes import Problem, Shape

MAX_FILE_BYTES = 10_000_000
_DELIMITERS = ",;\t"
_COLUMNS = ("batch", "m", "n", "k", "layout", "dtype", "precision")
_BATCH_NAME = re.compile(r"(n|num|numberof)?batch(es)?(count|cnt|size|sz|dim|num)?|bsz?")
_SUMMARY_LABEL = re.compile(
    r"(sub[- ]?|grand ?)?totals?\b.*|.* (sub)?totals?:?"
    r"|(sum|average|avg|mean|geomean|median|min|minimum|max|maximum|count|overall|summe|gesamt)"
    r"( of .*| ?\(.*\))?[ .:]*",
    re.IGNORECASE,
)
_SAMPLE_ROWS = 1000  # These first rows show what kind of values a column holds.

Row = tuple[int, list[str]]  # A line's number and its cells.


def read_problems(
    path: Path,
    elements: list[Element],
    layouts: list[str],
    precision: str,
    most: int | None = None,
) -> list[Problem]:
    """The file's distinct rows. The arguments stand in for a missing dtype, layout or precision.

    Reading stops once there are more than `most` problems.
    """
    lines = _lines(path)
    start, delimiter, header = _header(path, lines)
    rows = _rows(path, lines, start, delimiter, header)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    columns = _columns(f"{path}, line {start + 1}", header, sample)
    pick = operator.itemgetter(*columns.values())
    problems: dict[Problem, None] = {}
    seen, summaries = set(), []
    # A column with a word like "sum" in every row holds data, such as the kind of a reduction.
    label_columns = [
        at
        for at in range(len(header))
        if not all(_SUMMARY_LABEL.fullmatch(cells[at]) for _, cells in sample)
    ]
    for number, cells in itertools.chain(sample, rows):
        values = pick(cells)
        if values in seen:
            continue
        if any(_SUMMARY_LABEL.fullmatch(cells[at]) for at in label_columns):
            summaries.append(number)
            continue
        seen.add(values)
        try:
            row = dict(zip(columns, values, strict=True))
            problems |= dict.fromkeys(_problems(row, elements, layouts, precision))
        except GemmgenError as error:
            raise ShapeError(f"{path}, line {number}: {error}") from None
        if most and len(problems) > most:
            break
    if summaries:
        listed = ", ".join(map(str, summaries[:10])) + ", ..." * (len(summaries) > 10)
        warnings.warn(f"{path}, line {listed}: skipped as a total or other summary", stacklevel=2)
    if not problems:
        raise ShapeError(f"{path} has no shapes below its header")
    return list(problems)


def write_problems(path: Path, calls: Mapping[Problem, int]) -> None:
    path.write_bytes(_recording(calls))


def require_replaceable(path: Path) -> None:
    """Refuse now, before any work is done, a path that cannot be written or holds other data."""
    try:
        with path.open("a+b") as file:
            file.seek(0)
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None
    if content and not _is_recording(content):
        raise OptionError(f"{path} is not an earlier recording, so it was left as it is")


def _recording(calls: Mapping[Problem, int]) -> bytes:
    """A recording's bytes. The products that take the most arithmetic come first."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_COLUMNS, "calls"])
    for x in sorted(calls, key=lambda x: -x.flops * calls[x]):
        sizes = x.shape.batch, x.shape.m, x.shape.n, x.shape.k
        writer.writerow([*sizes, x.layout, x.element, x.precision, calls[x]])
    return text.getvalue().encode()


def _is_recording(content: bytes) -> bool:
    """Whether `content` is exactly what recording the products that it lists would write."""
    calls = {}
    try:
        for line in content.decode().splitlines()[1:]:
            *cells, count = line.split(",")
            (problem,) = _problems(dict(zip(_COLUMNS, cells, strict=True)), [], [], "")
            calls[problem] = _size("calls", count)
    except (GemmgenError, ValueError):
        return False
    return content == _recording(calls)


def _lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise OptionError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    # The columns that we read are ASCII, so a note in another encoding does no harm.
    return content.decode("utf-8-sig", errors="replace").splitlines(keepends=True)


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:100]):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            names = [cell.strip().lower() for cell in cells]
            if {"m", "n", "k"} <= set(names):
                return number, delimiter, names
    raise ShapeError(f"{path} has no header with the columns m, n and k; it must be CSV in UTF-8")


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str, header: list[str]
) -> Iterator[Row]:
    """The rows below the header that give a size, each with as many cells as the header."""
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    width, (m, n, k) = len(header), map(header.index, "mnk")
    try:
        for raw in reader:
            cells = [*map(str.strip, raw), *[""] * (width - len(raw))]
            # A comment needs the space, because #DIV/0! and #N/A are a spreadsheet's errors.
            if (cells[m] or cells[n] or cells[k]) and not raw[0].startswith("# "):
                if any(cells[width:]):
                    raise csv.Error("there are more values than the header has columns")
                yield start + 1 + reader.line_num, cells
    except csv.Error as error:
        raise ShapeError(f"{path}, line {start + 1 + reader.line_num}: {error}") from None


def _columns(where: str, header: list[str], sample: list[Row]) -> dict[str, int]:
    """The position of each of _COLUMNS that the file has."""
    found = {name: [at for at, x in enumerate(header) if x == name] for name in _COLUMNS}
    found["batch"] = found["batch"] or _batch_columns(where, header, sample)
    for name, positions in found.items():
        if len(positions) > 1:
            names = " and ".join(repr(header[at]) for at in positions[:2])
            raise ShapeError(f"{where}: two columns give {name}, {names}; rename one")
    return {name: positions[0] for name, positions in found.items() if positions}


def _batch_columns(where: str, header: list[str], sample: list[Row]) -> list[int]:
    """The columns that give the batch under another name."""
    names = [re.sub(r"[\W_]", "", name) for name in header]
    if named := [at for at, name in enumerate(names) if _BATCH_NAME.fullmatch(name)]:
        return named
    # B may also describe the matrix B, as "f32:column" does in CUTLASS's profiler.
    numeric = [
        at
        for at, name in enumerate(header)
        if name in ("a", "b") and any(re.match(r"[-+]?\d", cells[at]) for _, cells in sample)
    ]
    if {header[at] for at in numeric} == {"a", "b"}:
        raise ShapeError(f"{where}: beside A, B may or may not be the batch; rename it")
    return [at for at in numeric if header[at] == "b"]


def _problems(
    row: dict[str, str], elements: list[Element], layouts: list[str], precision: str
) -> list[Problem]:
    m, n, k = (_size(name, row.get(name, "")) for name in "mnk")
    shape = Shape(m, n, k, _size("batch", row.get("batch") or "1"))
    return [
        Problem(shape, element, layout, row.get("precision", "").lower() or precision)
        for element in ([float_element(row["dtype"])] if row.get("dtype") else elements)
        for layout in ([row["layout"].upper()] if row.get("layout") else layouts)
    ]


def _size(name: str, text: str) -> int:
    """Sizes are whole, so the mark in 4,096 or 4.096 groups digits, and in 512,00 is decimal."""
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", text):
        raise ShapeError(
            f"{name} is {text!r}, which may or may not be thousands; write only digits"
        )
    if re.fullmatch(r"[1-9][0-9]{0,2}([.,'\u2019\s][0-9]{3}){1,5}(?:[.,]00?)?", text):
        return int(re.sub(r"\D", "", re.sub(r"[.,]00?$", "", text)))
    if whole := re.fullmatch(r"\+?([0-9]{1,20})(?:[.,]0*)?", text):
        return int(whole[1])
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?[0-9]{1,2}", text) and float(text).is_integer():
        return int(float(text))
    raise ShapeError(f"{name} must be a whole number, not {text[:40]!r}")
