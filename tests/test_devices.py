from dataclasses import replace

import pytest
from helpers import GPU, described

from gemmgen.device import selection
from gemmgen.errors import DeviceError
from gemmgen.problem.formats import FLOAT32, FLOAT64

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


def card(name, vendor, units, mhz, sm=0, integrated=False):
    device = described(name, replace(GPU, compute_units=units, nvidia_sm=sm), vendor=vendor)
    return replace(device, clock_mhz=mhz, unified_memory=integrated)


CARDS = {
    "GT 710": card("GeForce GT 710", "NVIDIA", 1, 954, sm=35),
    "GTX 1050": card("GeForce GTX 1050", "NVIDIA", 5, 1455, sm=61),
    "GTX 1060": card("GeForce GTX 1060", "NVIDIA", 10, 1708, sm=61),
    "RTX 3050": card("GeForce RTX 3050 Laptop GPU", "NVIDIA", 16, 1500, sm=86),
    "RTX 3060": card("GeForce RTX 3060", "NVIDIA", 28, 1777, sm=86),
    "RTX 4090": card("GeForce RTX 4090", "NVIDIA", 128, 2520, sm=89),
    "A100": card("A100-SXM4-40GB", "NVIDIA", 108, 1410, sm=80),
    "Iris Xe": card("Intel(R) Iris(R) Xe Graphics", "Intel", 96, 1300, integrated=True),
    "Arc A380": card("Intel(R) Arc(TM) A380 Graphics", "Intel", 128, 2450),
    "Arc A770": card("Intel(R) Arc(TM) A770 Graphics", "Intel", 512, 2400),
    "Arc B580": card("Intel(R) Arc(TM) B580 Graphics", "Intel", 160, 2850),
    "Vega 8": card("gfx90c:xnack-", "AMD", 8, 2000, integrated=True),
    "780M": card("gfx1103", "AMD", 6, 2700, integrated=True),
    "RX 580": card("Ellesmere", "AMD", 36, 1340),
    "RX 6600": card("gfx1032", "AMD", 14, 2490),
    "RX 6600, Mesa": card("AMD Radeon RX 6600 (radeonsi, gfx1032, LLVM 19.1)", "AMD", 28, 2490),
    "RX 7900 XTX": card("gfx1100", "AMD", 48, 2304),
    "RX 7900 XTX, Mesa": card("AMD Radeon RX 7900 XTX (radeonsi, DRM 3.59)", "AMD", 96, 2304),
    "MI210": card("gfx90a:sramecc+:xnack-", "AMD", 104, 1700),
}


@pytest.mark.parametrize(
    ("stronger", "weaker", "element"),
    [
        ("GTX 1060", "Iris Xe", FLOAT32),
        ("GTX 1050", "Iris Xe", FLOAT32),
        ("RTX 3050", "Iris Xe", FLOAT32),
        ("Iris Xe", "GT 710", FLOAT32),
        ("GTX 1050", "Vega 8", FLOAT32),
        ("RTX 3050", "780M", FLOAT32),
        ("Arc A380", "780M", FLOAT32),
        ("RX 7900 XTX", "Arc A770", FLOAT32),
        ("RX 7900 XTX, Mesa", "Arc A770", FLOAT32),
        ("RX 6600", "RX 580", FLOAT32),
        ("RTX 3060", "RX 6600, Mesa", FLOAT32),
        ("Arc B580", "RX 6600", FLOAT32),
        ("RTX 4090", "A100", FLOAT32),
        ("A100", "RTX 4090", FLOAT64),
        ("MI210", "RTX 4090", FLOAT64),
    ],
)
def test_the_default_is_the_stronger_of_two_gpus(attached, stronger, weaker, element):
    attached[:] = CARDS[weaker], CARDS[stronger]
    assert selection.select(None, element) == CARDS[stronger]


def test_of_two_runtimes_for_one_cpu_intels_is_the_default_though_it_reports_no_clock(attached):
    intel = described("Ryzen 5", CPU, "Intel(R) OpenCL", "AuthenticAMD")
    attached[:] = replace(attached[0], clock_mhz=3600), intel
    assert selection.select(None) == intel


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
