"""One product on raw buffers, with a kernel for each way in which calls differ."""

import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import pyopencl as cl

from gemmgen.errors import Cause, KernelError, OptionError
from gemmgen.families.job import ALIGNMENT, NARROW_INDEX_LIMIT, Job, Matrix
from gemmgen.runtime.executable import BUFFER_SLOTS, Buffers, Executable, Scalars
from gemmgen.runtime.ladder import Ladder
from gemmgen.runtime.session import Session
from gemmgen.store.lookup import Choice

Overwritten = tuple[str, ...]  # The buffers that share memory with the result.


class Bound(NamedTuple):
    choice: Choice
    executable: Executable


class Product:
    def __init__(self, session: Session, job: Job, ladder: Ladder, room: int) -> None:
        self._session = session
        self._job = job
        self._ladder = ladder
        self._room = room
        self._bound: dict[tuple[object, ...], Bound] = {}
        self._last: tuple[Scalars, Overwritten, Executable] | None = None

    def run(
        self,
        queue: cl.CommandQueue,
        in_order: bool,
        buffers: Buffers,
        scalars: Scalars,
        overwritten: Overwritten,
        wait_for: list[cl.Event],
    ) -> cl.Event:
        last = self._last
        if last and last[0] == scalars and last[1] == overwritten:
            executable = last[2]
        else:
            executable = self.bind(scalars, overwritten).executable
            self._last = scalars, overwritten, executable
        try:
            return self._session.enqueue(executable, queue, in_order, buffers, scalars, wait_for)
        except KernelError as error:
            if error.cause != Cause.MEMORY or not executable.workspace_bytes:
                raise
        # The first launch touches the workspace, so nothing has been written to the result yet.
        self._session.release_workspace()
        self._room, self._bound, self._last = executable.workspace_bytes // 2, {}, None
        return self.run(queue, in_order, buffers, scalars, overwritten, wait_for)

    def bind(self, scalars: Scalars, overwritten: Overwritten) -> Bound:
        *offsets, alpha, beta = scalars
        require_real(alpha=alpha, beta=beta)
        job = self._job
        misaligned = tuple(
            x.buffer
            for x in (job.a, job.b, job.c)
            if x.aligned and offsets[BUFFER_SLOTS.index(x.buffer)] * x.element.size % ALIGNMENT
        )
        far = max(offsets) >= NARROW_INDEX_LIMIT
        key = misaligned, overwritten, far, alpha == 0, beta != 0
        if key not in self._bound:
            variation = _variation(job, *key)
            chosen = self._ladder.climb_down(self._session.gates, variation, self._room)
            self._bound[key] = Bound(*chosen)
        return self._bound[key]


def require_real(**scalars: Any) -> None:
    for name, value in scalars.items():
        # bfloat16 scalars are not registered as numbers.
        if not isinstance(value, numbers.Real) and getattr(value, "dtype", "") != "bfloat16":
            raise OptionError(f"{name} must be a real number, not {value!r}")


def _variation(
    job: Job,
    misaligned: tuple[str, ...],
    overwritten: Overwritten,
    far: bool,
    no_product: bool,
    beta: bool,
) -> Job:
    def placed(matrix: Matrix) -> Matrix:
        aligned = matrix.aligned and matrix.buffer not in misaligned
        return replace(matrix, aligned=aligned, overwritten=matrix.buffer in overwritten)

    bias = job.epilogue.bias
    return replace(
        job,
        k=0 if no_product else job.k,  # As in BLAS, an alpha of zero does not read A or B.
        a=placed(job.a),
        b=placed(job.b),
        c=placed(job.c),
        wide=job.wide or far,
        epilogue=replace(
            job.epilogue, beta=beta, bias=bias and replace(bias, values=placed(bias.values))
        ),
    )
