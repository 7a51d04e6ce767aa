"""The exported header, compiled and run on PoCL."""

import subprocess
from dataclasses import replace

import pytest
from helpers import GPU, cli, described, store

from gemmgen.elements import FLOAT64

NAME = 'Card "9"*/ \\ ??/ é'
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]


@pytest.fixture
def example(tmp_path, db, layer):
    """Winners of every kind, for a device that is not attached, exported and compiled."""
    card = described(NAME, replace(GPU, compute_units=2))
    store(db, card, "blocked:items_m=4,items_n=4,vector=4,buffers=2,split_k=3", "256")
    store(db, card, "blocked:items_m=1,items_n=4,tile_m=1", "1x4096x4096")
    store(db, card, "packed:block_m=48,block_n=64,block_k=64", "256", layout="NT")
    store(db, card, "blocked:items_m=4,items_n=2", "256", element=FLOAT64)
    store(db, card, "hopper:", "256", seconds=1e-9)
    assert cli("export", tmp_path / "c", "--device", "card", "--db", db).exit_code == 0
    build = ["cc", *STRICT, "example.c", "-lOpenCL", "-o", "example"]
    subprocess.run(build, cwd=tmp_path / "c", check=True)
    assert "hopper" not in (tmp_path / "c" / "gemmgen.h").read_text()

    def run(env):
        result = subprocess.run(
            [tmp_path / "c" / "example"], env=env, capture_output=True, text=True
        )
        assert result.stdout == "all four layouts are right\n", result.stderr

    return run


def test_on_the_tuned_device_no_fallback_is_needed(example, faulty, driver_log):
    example(faulty(alias=NAME + " (DRM 3.1)", refuse="items_m=8,items_n=8"))
    if not (log := driver_log()):
        pytest.skip("the system's OpenCL loader has no layers")
    assert set(log) == {"compiled"}


@pytest.mark.parametrize(
    "faults", [{}, {"alias": NAME, "items": 8}, {"alias": NAME, "silent_items": 8}], ids=str
)
def test_elsewhere_a_plainer_kernel_runs(example, faulty, faults):
    example(faulty(**faults) | ({} if faults else {"POCL_MAX_WORK_GROUP_SIZE": "8"}))


def test_export_overwrites_only_its_own_files(tmp_path):
    arguments = "export", tmp_path, "--device", "RV710"
    assert cli(*arguments).exit_code == cli(*arguments).exit_code == 0
    (tmp_path / "example.c").write_text("int main(void) {}")
    assert "was not written by gemmgen" in cli(*arguments).stderr
