import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pyopencl as cl
from click.testing import CliRunner
from pyopencl.array import Array

import gemmgen
from gemmgen.cli.main import main
from gemmgen.codegen import GENERATOR_VERSION
from gemmgen.device.identity import identify
from gemmgen.device.limits import Limits
from gemmgen.device.record import Device
from gemmgen.problem.formats import FLOAT32
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.store.writer import Writer

GPU = Limits(
    kind="gpu",
    opencl=(3, 0),
    compute_units=64,
    work_items=1024,
    work_item_sizes=(1024, 1024, 64),
    local_bytes=49152,
    dedicated_local=True,
    private_bytes=1024,
    global_bytes=2**34,
    allocation_bytes=2**32,
    argument_bytes=4096,
    address_bits=64,
    vector_width=1,
    float64=True,
    short_stores=True,
)
H100 = replace(GPU, compute_units=132, nvidia_sm=90, local_bytes=227 * 1024)

# Multiplies awkward operands, checks the result, and prints the profile and its origin.
MULTIPLY = """
    import numpy as np, gemmgen
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, s).astype(np.float32) for s in ((130, 237), (237, 293)))
    plan = gemmgen.plan(a, b)
    assert np.array_equal(plan(a, b), a @ b)
    print(plan.profile, plan.origin)
"""


def integers(*shape, dtype=np.float32, seed=0):
    """Values whose products are exact."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def view_on_device(base, view, device=None):
    """`view`, a view of the contiguous array `base`, as the same view of a copy on the device."""
    whole = gemmgen.to_device(base, device)
    offset = view.ctypes.data - base.ctypes.data if view.size else 0
    return Array(
        whole.queue,
        view.shape,
        view.dtype,
        data=whole.base_data,
        offset=offset,
        strides=view.strides,
    )


def to_host(array):
    """Any view of a device array, which pyopencl itself fetches only if it is contiguous."""
    if not isinstance(array, Array):
        return array
    if not array.size:
        return np.empty(array.shape, array.dtype)
    raw = np.empty(array.base_data.size, np.uint8)
    cl.enqueue_copy(array.queue, raw, array.base_data, wait_for=array.events)
    return np.ndarray(array.shape, array.dtype, raw, array.offset, array.strides)


def python(code, *arguments, env=None, check=True, prefix=()):
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert not check or result.returncode == 0, result.stderr
    return result


def command(*arguments, **options):
    """The command line, in a process of its own."""
    return python("from gemmgen.cli.main import main; main()", *arguments, **options)


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def described(name, limits=GPU, platform="Platform", vendor="NVIDIA", driver="1"):
    identity = identify(platform, vendor, name, limits)
    return Device(
        0, name, identity, replace(limits, model=f"{identity.vendor} {identity.name}"), driver
    )


def work_items(profile):
    return profile.resources(FLOAT32).items


def store(path, device, profile, shape="256", seconds=1.0, element=FLOAT32, layout="NN", **fields):
    """Put a made-up winner into a test's database."""
    problem = Problem(Shape.parse(shape), element, layout, fields.pop("precision", "full"))
    winner = gemmgen.Winner(
        device=device.identity,
        limits=device.limits,
        problem=problem,
        profile=gemmgen.Profile.parse(profile),
        driver=device.driver,
        seconds=seconds,
        **{"generator": GENERATOR_VERSION} | fields,
    )
    writer = Writer(path)
    try:
        return winner if writer.put_winner(winner, ()) else None
    finally:
        writer.close()
