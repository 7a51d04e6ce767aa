"""The second and third gates: does a schedule build, launch and give NumPy's answer?"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gemmgen.codegen.gemm import Job
from gemmgen.codegen.profile import Profile
from gemmgen.codegen.schedule import Schedule
from gemmgen.driver.built_schedule import BUFFER_SLOTS, Executable
from gemmgen.driver.errors import await_success, failing_as
from gemmgen.driver.programs import Programs
from gemmgen.errors import Cause, KernelError
from gemmgen.verify import reference
from gemmgen.verify.probes import Probe, probes


def _scalars(job: Job) -> tuple[complex, complex]:
    return (1.5 + 2j, 1j - 0.5) if job.element.is_complex else (1.5, -0.5)


def verify(
    queue: cl.CommandQueue,
    programs: Programs,
    profile: Profile,
    job: Job,
    schedule_of: Callable[[Job], Schedule],
) -> None:
    """Raise KernelError unless the kernels that `job` needs are right on every probe."""
    schedule = schedule_of(job)
    for probe in probes(profile, job, with_infinity=schedule.guarded):
        small = schedule_of(probe.job)
        assert small.kernels == schedule.kernels, "a kernel's source depends on a size"
        precision = profile.precision(job.element.real)
        _compare(probe, _run(queue, Executable(programs, small, job), probe), precision)


def _run(queue: cl.CommandQueue, executable: Executable, probe: Probe) -> NDArray[Any]:
    memory = {name: storage.memory for name, storage in probe.storage.items()}
    # All bits set is a NaN in every floating type.
    for each in filter(None, (executable.constants, executable)):
        memory[each.schedule.workspace] = np.full(each.workspace_bytes + 1, 0xFF, np.uint8)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    with failing_as(Cause.MEMORY):
        buffers = {
            name: cl.Buffer(queue.context, flags, hostbuf=values.view(np.uint8))
            for name, values in memory.items()
        }
    a, b, c, bias = (
        probe.storage[name].offset if name in probe.storage else 0 for name in BUFFER_SLOTS[:4]
    )
    result = np.empty_like(memory["c"])
    with failing_as(Cause.LAUNCH):
        slots = [buffers.get(name) for name in BUFFER_SLOTS]
        # Some drivers report a failed launch only through its event.
        for each in filter(None, (executable.constants, executable)):
            await_success(each.enqueue(queue, slots, (a, b, c, bias, *_scalars(probe.job)), None))
        cl.enqueue_copy(queue, result.view(np.uint8), buffers["c"])
    return result


def _compare(probe: Probe, result: NDArray[Any], precision: str) -> None:
    job, output = probe.job, probe.storage["c"]
    where = f"at {job.m}x{job.n}x{job.k}"
    with np.errstate(all="ignore"):
        expected = reference.activate(job.epilogue.activation, _evaluate(probe, np.positive))
        slack = None
        if not probe.exact:
            error = reference.relative_error(job.element, precision, job.k)
            slack = 2 * error * _evaluate(probe, np.abs)
    actual = output.view(result)
    wrong = reference.mismatches(actual, expected, slack)
    if wrong.any():
        first = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise KernelError(
            Cause.WRONG,
            f"{wrong.sum()} of {wrong.size} values are wrong {where}; "
            f"C{list(first)} is {actual[first]}, not {expected[first]}",
        )
    actual[...] = output.view()
    if result.tobytes() != output.memory.tobytes():
        raise KernelError(Cause.WRONG, f"the kernel wrote outside C {where}")


def _evaluate(probe: Probe, each: np.ufunc) -> reference.Values:
    """The result before its activation, with `each` applied to every input."""
    job = probe.job
    values = {name: each(reference.widened(x.view())) for name, x in probe.storage.items()}
    alpha, beta = map(each, _scalars(job))
    total: reference.Values = alpha * (values[job.a.buffer] @ values[job.b.buffer])
    if job.epilogue.beta:
        total += beta * values["c"]
    if job.epilogue.bias:
        total += values["bias"].mT if job.epilogue.bias.axis == "row" else values["bias"]
    return total
