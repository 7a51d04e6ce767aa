"""The whole path, from a wheel that is installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import MULTIPLY, python

import gemmgen

ROOT = Path(__file__).parent.parent


def test_record_tune_merge_export_and_run(tmp_path):
    build = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT)).build
    (wheel,) = build(directory=str(tmp_path))
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")
    assert (site / "gemmgen" / "py.typed").exists()
    app = Path(shutil.copytree(ROOT / "scripts" / "example_app", tmp_path / "app"))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path[1:]])}

    def run(line):
        command = [sys.executable, *line.split()]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert run("-c print(__import__('gemmgen').__file__)").startswith(str(site))
    run("app/app.py --record shapes.csv")
    # The first of each kind, so both runtimes where there are two.
    devices = list({x.identity: x.index for x in reversed(gemmgen.devices())}.values())
    for index in devices:
        run(f"-m gemmgen tune --device {index} --shapes shapes.csv --budget 3 --db {index}.db")
    run(f"-m gemmgen db merge {' '.join(f'{index}.db' for index in devices)} --db all.db")
    run("-m gemmgen db export app/app.db --db all.db")

    before = {path: path.read_bytes() for path in app.glob("*.*")}
    app.chmod(0o555)
    try:
        assert run("app/app.py").strip().endswith(str(app / "app.db"))
    finally:
        app.chmod(0o755)
    assert {path: path.read_bytes() for path in app.glob("*.*")} == before


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_clone_without_symbolic_links_multiplies(tmp_path):
    clone = tmp_path / "clone"
    subprocess.run(["git", "clone", "-q", "-c", "core.symlinks=false", ROOT, clone], check=True)
    code = f"""
    import sys, warnings
    sys.path.insert(0, {str(clone)!r})
    warnings.simplefilter("error", UserWarning)
    {MULTIPLY}
    print(gemmgen.__file__)
    """
    assert str(clone) in python(code).stdout
