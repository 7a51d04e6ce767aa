"""One product on raw buffers, with a kernel for each way in which calls differ."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.choice.catalogue import Choice
from gemmgen.codegen.gemm import ALIGNMENT, NARROW_INDEX_LIMIT, Job, Matrix
from gemmgen.driver.built_schedule import BUFFER_SLOTS, Buffers, Executable, Repeater, Scalars
from gemmgen.driver.errors import await_success, failing_as
from gemmgen.errors import Cause, KernelError
from gemmgen.runtime.prepared import buffer_of
from gemmgen.runtime.request import Request

INPUTS = ("a", "b", "bias")
Overwritten = tuple[str, ...]  # The inputs that share memory with the result.


class Bound(NamedTuple):
    choice: Choice
    executable: Executable


class _Circumstances(NamedTuple):
    """What may differ between two calls of a plan and needs another kernel."""

    misaligned: tuple[str, ...]
    overwritten: Overwritten
    far: bool
    no_product: bool
    beta: bool
    unsplittable: bool


class Product:
    def __init__(self, request: Request, job: Job, weights: str | None) -> None:
        """`weights` names the buffer that holds prepared weights, if one does."""
        self._session, self._work_queue = request.session, request.work_queue
        self._job = job
        self._ladder = request.ladder
        self._room = min(self._session.device.limits.allocation_bytes, request.memory)
        sides = {"a": (job.m, job.k), "b": (job.k, job.n)}
        # Without room for what is made of them, weights are an operand like any other.
        fits = (
            weights and 2 * job.element.accumulator.size * math.prod(sides[weights]) <= self._room
        )
        self._weights = weights if fits else None
        self._bound: dict[_Circumstances, Bound] = {}
        self._last: tuple[Scalars, Overwritten, Executable] | None = None
        self._ran: Executable | None = None

    def run(
        self,
        buffers: Buffers,
        scalars: Scalars,
        overwritten: Overwritten,
        wait_for: list[cl.Event],
        weights: Any = None,
    ) -> cl.Event:
        last = self._last
        if last and last[0] == scalars and last[1] == overwritten:
            executable = last[2]
        else:
            executable = self.bind(scalars, overwritten).executable
            self._last = scalars, overwritten, executable
        try:
            if executable.constants:
                form = self._form(executable.constants, weights, buffers, scalars)
                buffers = (*buffers[:4], form)
                if form is None:
                    executable = self.bind(scalars, overwritten, unsplittable=True).executable
            self._ran = executable
            return self._work_queue.enqueue(executable, buffers, scalars, wait_for)
        except KernelError as error:
            if error.cause != Cause.MEMORY or not executable.schedule.temporary_bytes:
                raise
        # Temporaries are touched before the result is, so nothing has been written to it yet.
        self._session.release_memory()
        self._room, self._bound, self._last = executable.schedule.temporary_bytes // 2, {}, None
        return self.run(buffers, scalars, overwritten, wait_for, weights)

    def repeater(self, buffers: Buffers, scalars: Scalars, weights: Any) -> Repeater | None:
        """Does the last run again, whose arguments these are."""
        ran = self._ran
        assert ran
        if not ran.constants:
            return self._work_queue.repeater(ran, buffers, scalars)
        memory = buffer_of(weights)
        forms = memory.forms
        form = None if memory.exposed else forms.get(ran.constants.identity)
        again = form and self._work_queue.repeater(ran, (*buffers[:4], form), scalars)
        return again and (lambda wait_for: again(wait_for) if memory.forms is forms else None)

    def bind(self, scalars: Scalars, overwritten: Overwritten, unsplittable: bool = False) -> Bound:
        *offsets, alpha, beta = scalars
        job = self._job
        misaligned = tuple(
            x.buffer
            for x in (job.a, job.b, job.c)
            if x.aligned and offsets[BUFFER_SLOTS.index(x.buffer)] * x.element.size % ALIGNMENT
        )
        far = max(offsets) >= NARROW_INDEX_LIMIT
        key = _Circumstances(misaligned, overwritten, far, alpha == 0, beta != 0, unsplittable)
        bound = self._bound.get(key)
        if bound is None:
            ladder = self._ladder.unrestricted if unsplittable else self._ladder
            chosen = ladder.climb_down(self._session.gates, self._variation(key), self._room)
            bound = self._bound[key] = Bound(*chosen)
        return bound

    def _variation(self, now: _Circumstances) -> Job:
        def placed(matrix: Matrix) -> Matrix:
            return replace(
                matrix,
                aligned=matrix.aligned and matrix.buffer not in now.misaligned,
                constant=matrix.buffer == self._weights and not now.unsplittable,
                copy_first=matrix.buffer in now.overwritten,
            )

        job, bias = self._job, self._job.epilogue.bias
        bias = bias and replace(bias, values=placed(bias.values))
        return replace(
            job,
            k=0 if now.no_product else job.k,  # As in BLAS, an alpha of zero reads neither A nor B.
            precision="fma" if now.unsplittable else job.precision,
            a=placed(job.a),
            b=placed(job.b),
            c=placed(job.c),
            wide=job.wide or now.far,
            epilogue=replace(job.epilogue, beta=now.beta, bias=bias),
        )

    def _form(self, passes: Executable, weights: Any, buffers: Buffers, scalars: Scalars) -> Any:
        """The weights after `passes`, which run once; None if those raised their flag."""
        memory = buffer_of(weights)
        forms = {} if memory.exposed else memory.forms
        if passes.identity not in forms:
            queue, flag = self._session.new_queue(), np.zeros(1, np.uint64)
            with failing_as(Cause.LAUNCH):
                if memory.reached:  # A kernel of the caller's may have left no event.
                    (weights.queue or self._work_queue.queue).finish()
                weights.finish()
            with self._session.preparing, failing_as(Cause.MEMORY):
                form = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, passes.workspace_bytes)
                await_success(passes.enqueue(queue, (*buffers[:4], form), scalars, None))
                cl.enqueue_copy(queue, flag, form)
                raised = passes.schedule.guarded and flag[0] == passes.ticket
                forms[passes.identity] = None if raised else form
        return forms[passes.identity]
