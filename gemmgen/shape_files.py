"""Lists of products as CSV files."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path

from gemmgen.elements import Element, float_element
from gemmgen.errors import GemmgenError, OptionError, ShapeError
from gemmgen.problem import Problem, Shape

MAX_FILE_BYTES = 10_000_000
_DELIMITERS = ",;\t"
_COLUMNS = ("batch", "m", "n", "k", "layout", "dtype", "precision")


def read_problems(
    path: Path, elements: list[Element], layouts: list[str], precision: str
) -> list[Problem]:
    """The file's rows. Where one has no dtype, layout or precision, the given ones stand in."""
    lines = _lines(path)
    start, delimiter, header = _header(path, lines)
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    problems = []
    try:
        for cells in rows:
            row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
            if any(row.get(name) for name in "mnk") and not _is_comment(cells):
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise ShapeError("there are more values than the header has columns")
                problems += _problems(row, elements, layouts, precision)
    except (GemmgenError, csv.Error) as error:
        raise ShapeError(f"{path}, line {start + 1 + rows.line_num}: {error}") from None
    if not problems:
        raise ShapeError(f"{path} has no shapes below its header")
    return problems


def write_problems(path: Path, calls: Mapping[Problem, int]) -> None:
    """The products that take the most arithmetic come first."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*_COLUMNS, "calls"])
        for x in sorted(calls, key=lambda x: -x.flops * calls[x]):
            sizes = x.shape.batch, x.shape.m, x.shape.n, x.shape.k
            writer.writerow([*sizes, x.layout, x.element, x.precision, calls[x]])


def require_replaceable(path: Path) -> None:
    """Refuse now, before any work is done, a path that cannot be written or holds other data."""
    try:
        with path.open("a+b") as file:
            file.seek(0)
            start = file.readline(200)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None
    if start and not start.startswith(",".join(_COLUMNS).encode()):
        raise OptionError(f"{path} is not an earlier recording, so it was left as it is")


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
                if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise ShapeError(f"{path}, line {number + 1}: two columns are named {twice[0]}")
                return number, delimiter, names
    raise ShapeError(f"{path} has no header with the columns m, n and k; it must be CSV in UTF-8")


def _is_comment(cells: list[str]) -> bool:
    # With the space, as #DIV/0! and #N/A are a spreadsheet's errors.
    return cells[0].startswith("# ")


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
    """Sizes are whole, so 4,096 and 4.096 can only be thousands; and 512.0 or 512,00 decimals."""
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
