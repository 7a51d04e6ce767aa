from dataclasses import replace

import pytest
from helpers import GPU, described

from gemmgen.device import selection
from gemmgen.elements import FLOAT32, FLOAT64
from gemmgen.errors import DeviceError

CPU = replace(GPU, kind="cpu", vector_width=8)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("AMD PITCAIRN (DRM 2.46.0 / 4.8.0, LLVM 4.0.1)", "AMD PITCAIRN (DRM 3.1 / 6.1, LLVM 15)"),
        ("gfx90c", "gfx90c:xnack-"),
        ("GeForce RTX 2080 Ti", "NVIDIA GeForce RTX 2080 Ti"),
        (
            "pthread-Intel(R) Core(TM) i7-8550U CPU @ 1.80GHz",
            "cpu-skylake-Intel(R) Core(TM) i7-8550U CPU @ 1.80GHz",
        ),
    ],
)
def test_an_identity_survives_a_driver_update(old, new):
    assert described(old).identity == described(new, driver="2").identity
    assert described(old).identity != described(old + " Ultra").identity


@pytest.fixture
def attached(monkeypatch):
    found = [
        described("Ryzen 5", CPU, "Portable Computing Language", "AuthenticAMD"),
        described("GeForce GT 210", replace(GPU, float64=False, compute_units=2)),
        described("Radeon R5", replace(GPU, float64=False, compute_units=8), vendor="AMD"),
        described("Radeon R5", replace(GPU, float64=False, compute_units=8), vendor="AMD"),
    ]
    found = [replace(device, index=index) for index, device in enumerate(found)]
    monkeypatch.setattr(selection, "devices", lambda: found)
    monkeypatch.delenv("GEMMGEN_DEVICE", raising=False)
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    return found


@pytest.mark.parametrize(
    ("spec", "index"), [("radeon", 2), ("3", 3), (1, 1), ("210", 1), ("pocl", 0), (" cpu ", 0)]
)
def test_selecting_by_name_or_index(attached, spec, index):
    assert selection.select(spec) == attached[index]


def test_the_default_is_the_strongest_that_has_the_dtype(attached, monkeypatch):
    assert selection.select(None, FLOAT32) == attached[2]
    assert selection.select(None, FLOAT64) == attached[0]
    monkeypatch.setenv("GEMMGEN_DEVICE", "geforce")
    assert selection.select(None) == attached[1]


def test_a_name_that_matches_different_devices_lists_them(attached):
    with pytest.raises(DeviceError, match=r"(?s)several devices.*1: GeForce.*2: Radeon"):
        selection.select("gpu")


def test_a_name_that_matches_nothing_lists_the_choices(attached):
    with pytest.raises(DeviceError, match=r"(?s)0: Ryzen 5.*ATI RV710 \(described"):
        selection.select("RV999")


def test_without_a_driver_the_error_says_how_to_get_one(attached):
    attached.clear()
    with pytest.raises(DeviceError, match="install its vendor's driver"):
        selection.select(None)
