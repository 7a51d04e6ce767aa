"""scripts/gpu_tests.py records only what ran and passed, and lists what has changed since."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts" / "gpu_tests.py"

# Stands in for the GPU tests. A render passes unless its text says "broken".
TESTS = """
import os, pathlib, pytest

@pytest.mark.parametrize("name", ["new", "old"])
def test_render(name, record_property):
    if name == "new":
        pytest.skip("needs a newer device")
    for key, value in {"render": name, "device": "Mock", "driver": "7"}.items():
        record_property(key, value)
    assert "broken" not in pathlib.Path(f"tests/renders/{name}.cl").read_text()

def test_accuracy():
    assert not os.path.exists("inaccurate")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a copy of the script in a checkout with two renders."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "tests/renders").mkdir(parents=True)
    copy = shutil.copy(SCRIPT, tmp_path / "scripts")
    for path in SCRIPT.parent.with_name("tests").glob("test_*.py"):
        (tmp_path / "tests" / path.name).write_text(TESTS * (path.stem == "test_renders"))
    for name in ("new", "old"):
        (tmp_path / f"tests/renders/{name}.cl").write_text(name)

    def run(*options, status=0):
        result = subprocess.run([sys.executable, copy, *options], capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    return run


def test_a_render_that_changes_after_it_passed_is_listed(script, tmp_path):
    record = tmp_path / "out" / "record.json"
    assert "new: no record\n1 of 2 renders" in script("--record", record, "-q")
    assert list(json.loads(record.read_text())["Mock"]) == ["old"]
    assert not (tmp_path / "tests/renders/passed.json").exists()
    (tmp_path / "tests/renders/old.cl").write_text("edited")
    listed = script("--record", record, "--changed")
    assert "old: changed since it passed on Mock, driver 7\n0 of 2 renders" in listed


def test_a_run_with_any_failure_adds_nothing(script, tmp_path):
    (tmp_path / "inaccurate").touch()
    assert "old: no record" in script(status=1)


def test_a_render_that_fails_loses_its_record(script, tmp_path):
    assert "1 of 2 renders" in script()
    (tmp_path / "tests/renders/old.cl").write_text("broken")
    assert "old: no record" in script(status=1)
