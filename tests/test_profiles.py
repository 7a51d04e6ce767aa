"""Profiles, the rules and the source that they render to."""

import shutil
import subprocess
from dataclasses import replace

import pytest
from helpers import GPU, cli, work_items

from gemmgen import Profile
from gemmgen.codegen.rules import refusals
from gemmgen.device.record import DESCRIBED
from gemmgen.errors import ProfileError
from gemmgen.problem.formats import FLOAT16, FLOAT32, FLOAT64
from gemmgen.problem.shapes import Problem, Shape

RV710 = DESCRIBED[0].limits


@pytest.mark.parametrize(
    ("text", "items", "block", "local_floats"),
    [
        ("1,8,32,8,4,4,4,1,0", 64, (32, 32), 1056),
        ("(1, 4, 32, 4, 4, 4, 4, 1, 0)", 16, (16, 16), 528),
    ],
)
def test_viennacl_tuples(text, items, block, local_floats):
    profile = Profile.parse(text)
    assert work_items(profile) == items
    assert profile.block == block
    assert profile.resources(FLOAT32).local_bytes == 4 * local_floats


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nine numbers"),
        ("1,8,32", "nine numbers"),
        ("turbo:tile_m=4", "FAMILY"),
        ("blocked:tile=4", "no field 'tile'"),
        ("blocked:tile_m=4,tile_m=8", "twice"),
        ("blocked:tile_m=1000000000", "from 1 to 256"),
        ("blocked:tile_m=*/ evil", "from 1 to 256"),
        ("3,8,32,8,4,4,4,1,0", "one of 1, 2, 4, 8, 16"),
        ("blocked:" + "," * 2000, "at most 1000 characters"),
    ],
)
def test_unreadable_profiles(text, message):
    with pytest.raises(ProfileError, match=message):
        Profile.parse(text)


@pytest.mark.parametrize(
    ("text", "limits", "element", "expected"),
    [
        ("1,4,32,4,4,4,4,1,0", RV710, FLOAT32, []),
        ("1,8,32,8,4,4,4,1,0", RV710, FLOAT32, [("work-group size", "64 work-items", "32")]),
        (
            "blocked:items_m=128,items_n=2",
            replace(GPU, work_items=2048, work_item_sizes=(2048, 64, 64)),
            FLOAT32,
            [("work-group dimension 1", "128 work-items", "64")],
        ),
        ("1,4,256,4,4,4,4,1,0", RV710, FLOAT32, [("local memory", "16448 bytes", "16384")]),
        ("1,4,8,4,4,4,4,1,0", RV710, FLOAT64, [("dtype", "float64 (cl_khr_fp64)", "float32")]),
        (
            "1,4,8,4,4,4,4,1,0",
            RV710,
            FLOAT16,
            [("dtype", "2-byte stores for float16", "4-byte stores")],
        ),
        (
            "1,4,8,4,16,4,16,0,0",
            GPU,
            FLOAT32,
            [("private memory", "1152 bytes per work-item", "1024")],
        ),
    ],
)
def test_a_refusal_names_the_rule_the_need_and_the_limit(text, limits, element, expected):
    found = refusals(Profile.parse(text), Problem(Shape(64, 64, 64), element), limits)
    assert [(each.rule, each.need, each.limit) for each in found] == expected


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_blocked_source_is_opencl_c_1_0(dtype):
    profile = "blocked:items_m=4,items_n=4,vector=4,buffers=2,split_k=2"
    programs = cli("emit", profile, "--dtype", dtype).stdout.split("/* ---- The next program")
    assert len(programs) == 2
    for source in (programs[0], "/*" + programs[1]):
        flags = ["-xcl", "-cl-std=CL1.0", "--target=spir", "-fsyntax-only", "-Werror", "-"]
        result = subprocess.run(["clang", *flags], input=source, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr
