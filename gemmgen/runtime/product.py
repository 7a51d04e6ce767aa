"""One product on raw buffers, with a kernel for each way in which calls differ."""

import math
import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.elements import Element
from gemmgen.errors import Cause, KernelError, OptionError
from gemmgen.families.job import ALIGNMENT, NARROW_INDEX_LIMIT, Job, Matrix
from gemmgen.runtime.driver_errors import await_success, failing_as
from gemmgen.runtime.executable import BUFFER_SLOTS, Buffers, Executable, Repeater, Scalars
from gemmgen.runtime.request import Request
from gemmgen.store.lookup import Choice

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
        self._session, self._queue = request.session, request.queue
        out_of_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._in_order = not self._queue.properties & out_of_order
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
        self._session.note_use_of(self._queue)

    def run(
        self,
        buffers: Buffers,
        scalars: Scalars,
        overwritten: Overwritten,
        wait_for: list[cl.Event],
        forms: Any = None,
    ) -> cl.Event:
        last = self._last
        if last and last[0] == scalars and last[1] == overwritten:
            executable = last[2]
        else:
            executable = self.bind(scalars, overwritten).executable
            self._last = scalars, overwritten, executable
        try:
            if executable.constants:
                form = self._form(executable.constants, forms, buffers, scalars)
                buffers = (*buffers[:4], form)
                if form is None:
                    executable = self.bind(scalars, overwritten, unsplittable=True).executable
            self._ran = executable
            return self._session.enqueue(
                executable, self._queue, self._in_order, buffers, scalars, wait_for
            )
        except KernelError as error:
            if error.cause != Cause.MEMORY or not executable.schedule.temporary_bytes:
                raise
        # Temporaries are touched before the result is, so nothing has been written to it yet.
        self._session.release_memory()
        self._room, self._bound, self._last = executable.schedule.temporary_bytes // 2, {}, None
        return self.run(buffers, scalars, overwritten, wait_for, forms)

    def repeater(self, buffers: Buffers, scalars: Scalars, forms: Any) -> Repeater | None:
        """Does the last run again, whose arguments these are."""
        ran = self._ran
        if not ran or not self._in_order:
            return None
        if ran.constants:
            buffers = (*buffers[:4], forms[ran.constants.identity])
        return self._session.repeater(ran, self._queue, buffers, scalars)

    def bind(self, scalars: Scalars, overwritten: Overwritten, unsplittable: bool = False) -> Bound:
        *offsets, alpha, beta = scalars
        job = self._job
        require_scalars(job.element, alpha=alpha, beta=beta)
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

    def _form(self, passes: Executable, forms: Any, buffers: Buffers, scalars: Scalars) -> Any:
        """The weights after `passes`, which run once; None if those raised their flag."""
        if passes.identity not in forms:
            queue, flag = self._session.side_queue, np.zeros(1, np.uint64)
            with self._session.preparing, failing_as(Cause.MEMORY):
                form = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, passes.workspace_bytes)
                await_success(passes.enqueue(queue, (*buffers[:4], form), scalars, None))
                cl.enqueue_copy(queue, flag, form)
                raised = passes.schedule.guarded and flag[0] == passes.ticket
                forms[passes.identity] = None if raised else form
        return forms[passes.identity]


def require_scalars(element: Element, **scalars: Any) -> None:
    kind, name = (numbers.Complex, "") if element.is_complex else (numbers.Real, "real ")
    for option, value in scalars.items():
        # bfloat16 scalars are not registered as numbers.
        if not isinstance(value, kind) and type(value).__name__ != "bfloat16":
            raise OptionError(f"{option} must be a {name}number, not {value!r}")
