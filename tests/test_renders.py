"""The committed renders show every change to a kernel, also where no GPU can run it."""

import difflib

import pytest
from kernel_cases import FAMILY_NAMES
from render_set import FOLDER, RENDERS, source_of

ADVICE = (
    "If the change is meant, run `python tests/render_set.py`, then scripts/gpu_tests.py on a "
    "GPU, and consider raising GENERATOR_VERSION."
)


def require_current(name):
    committed, generated = (FOLDER / f"{name}.cl").read_text(), source_of(name)
    if generated != committed:
        lines = committed.splitlines(), generated.splitlines()
        difference = difflib.unified_diff(*lines, f"{name}.cl", "generated", lineterm="")
        pytest.fail("\n".join([*difference, ADVICE]), pytrace=False)


@pytest.mark.parametrize("name", RENDERS)
def test_the_render_is_current(name):
    require_current(name)


def test_every_family_has_a_render_and_no_file_is_left_over():
    kernels = {kernel.name for case in RENDERS.values() for kernel in case.kernels()}
    assert kernels >= {f"gemm_{family}" for family in FAMILY_NAMES}
    assert {path.stem for path in FOLDER.glob("*.cl")} == set(RENDERS)


@pytest.mark.parametrize("name", RENDERS)
def test_the_render_matches_numpy(name, device, record_property):
    """scripts/gpu_tests.py reads these properties from pytest's report."""
    if not RENDERS[name].runs_on(device):
        pytest.skip(f"needs a device like {RENDERS[name].target}")
    record_property("render", name)
    record_property("device", device.name)
    record_property("driver", device.driver)
    require_current(name)
    RENDERS[name].run(device)
