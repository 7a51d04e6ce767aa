"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pages
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in blocks(page, "python"):
        exec(example, names)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("gemmgen "):
            arguments = shlex.split(line, comments=True)[1:]
            short = ["--budget", "1"] * (arguments[0] == "tune")
            result = cli(*arguments, *short)
            assert result.exit_code == 0, f"{line}\n{result.stderr}"


@pages
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert "://" in target or (page.parent / target).exists()
