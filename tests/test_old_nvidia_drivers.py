"""Before CUDA 12.5, tensor maps take their strides in other units than hopper's kernels give."""

import pyopencl.array
import pytest
from helpers import integers
from kernel_cases import pose_as_h100
from numpy.testing import assert_array_equal

import gemmgen


@pytest.fixture(autouse=True)
def own_verdicts(own_files, tmp_path, monkeypatch):
    """Other tests must not inherit the verdicts on a device that only poses as an H100."""
    monkeypatch.setenv("GEMMGEN_CACHE", str(tmp_path / "cache"))


def operands(queue):
    a, b = integers(64, 64, dtype="f2"), integers(64, 64, dtype="f2", seed=1)
    return pyopencl.array.to_device(queue, a), pyopencl.array.to_device(queue, b)


@pytest.mark.parametrize(
    ("version", "accepted"), [("8.3", False), ("8.4", False), ("8.5", True), ("10.0", True)]
)
def test_hopper_is_loaded_only_from_ptx_8_5(monkeypatch, device, version, accepted):
    queue, _, loaded = pose_as_h100(monkeypatch, device, version)
    message = "only poses" if accepted else "needs NVIDIA's driver 555"
    with pytest.raises(gemmgen.GemmgenError, match=message):
        gemmgen.matmul(*operands(queue), profile="hopper:")
    assert ("gemm_hopper" in loaded) == accepted


def test_matmul_steps_down_from_hopper_on_driver_550(monkeypatch, device):
    queue, compiled, loaded = pose_as_h100(monkeypatch, device, "8.4")
    a, b = operands(queue)
    assert_array_equal(gemmgen.matmul(a, b).get(), a.get() @ b.get())
    assert "gemm_hopper" in compiled
    assert "gemm_hopper" not in loaded
    assert "gemm_mma" in loaded
