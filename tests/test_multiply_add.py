"""The packed family calls fma() only where it is one instruction."""

import shutil
import subprocess
from dataclasses import replace

import pytest
from helpers import GPU

from gemmgen import Profile
from gemmgen.codegen.scheduling import make_schedule
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.problem.strides import job_of


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C preprocessor")
@pytest.mark.parametrize("profile", ["packed:", "packed:dots=1"])
@pytest.mark.parametrize(
    ("macros", "fused"),
    [
        ("", False),  # Mesa's rusticl names no target.
        ("__SPIR__", False),  # Intel's runtime.
        ("__x86_64__ __SSE2__", False),
        ("__arm__", False),
        ("__x86_64__ __SSE2__ __FMA__", True),
        ("__aarch64__ __ARM_FEATURE_FMA", True),
        ("FP_FAST_FMAF", True),
    ],
)
def test_fma_is_called_only_where_the_compiler_has_the_instruction(profile, macros, fused):
    job = job_of(Problem(Shape.parse("64"), layout="NT"), "cpu")
    (launch,) = make_schedule(Profile.parse(profile), job, replace(GPU, kind="cpu")).launches
    command = ["cc", "-E", "-undef", *(f"-D{name}" for name in macros.split()), "-"]
    code = subprocess.check_output(command, input=launch.kernel.source, text=True)
    assert ("fma(" in code) == fused
