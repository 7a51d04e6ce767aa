"""From the layouts of a call's operands to a bound call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.choice.selector import Selection
from gemmgen.codegen.gemm import NARROW_INDEX_LIMIT, CallForm
from gemmgen.driver.bound_call import BoundCall
from gemmgen.driver.errors import await_success, failing_as
from gemmgen.driver.queues import WorkQueue
from gemmgen.errors import Cause
from gemmgen.problem.epilogue import OPERANDS, VECTORS, Epilogue
from gemmgen.problem.geometry import geometry_of
from gemmgen.problem.strides import ALIGNMENT, Ints, Strided
from gemmgen.runtime.prepared import Prepared, buffer_of
from gemmgen.runtime.setup import Setup

Scalars = tuple[Any, ...]  # In the order of SCALARS.


class Placement(NamedTuple):
    """Where a call's operands lie, in the order of OPERANDS."""

    buffers: Sequence[Any]
    offsets: Ints
    overwritten: tuple[str, ...]  # The inputs that share memory with the result.


class Binder:
    """For operands of one set of layouts."""

    __slots__ = (
        "_activation",
        "_layouts",
        "_room",
        "_selections",
        "_setup",
        "_weights",
        "geometry",
        "workspace_bytes",
    )

    def __init__(
        self,
        setup: Setup,
        layouts: Sequence[Strided | None],
        activation: str | None,
        weights: str | None,
        room: int,
    ) -> None:
        """`weights` names the operand that is prepared. Temporaries may take `room` bytes."""
        self._setup, self._layouts, self._activation, self._room = setup, layouts, activation, room
        self.geometry = geometry_of(layouts, setup.needs_alignment)
        # Without room for what is made of them, weights are an operand like any other.
        if weights and (layout := layouts[OPERANDS.index(weights)]):
            values = np.prod(layout.shape[-2:], dtype=float)
            weights = weights if 2 * setup.element.accumulator.size * values <= room else None
        self._weights = weights
        self._selections: dict[object, Selection] = {}
        self.workspace_bytes = 0  # Of the last selection.

    def bind(self, placement: Placement, scalars: Scalars, operands: Sequence[Any]) -> BoundCall:
        selection, form = self.select(placement, scalars), None
        values = placement.offsets + scalars
        if self._weights and selection.built.constants:
            weights = operands[OPERANDS.index(self._weights)]
            form = self._form_of(weights, selection, placement, values)
            if form is None:
                selection = self.select(placement, scalars, splittable=False)
        queue, buffers = self._setup.work_queue, (*placement.buffers, form)
        return BoundCall(selection.built, selection.sizes, queue, buffers, values)

    def select(self, placement: Placement, scalars: Scalars, splittable: bool = True) -> Selection:
        _, offsets, overwritten = placement
        alpha, beta = scalars
        misaligned, far = (), False
        if any(offsets):
            far = max(offsets) >= NARROW_INDEX_LIMIT
            triples = zip(
                "abc" if self._setup.needs_alignment else "", offsets, self._layouts, strict=False
            )
            misaligned = tuple(
                name for name, at, x in triples if x and at * x.element.size % ALIGNMENT
            )  # type: ignore[assignment]
        # As in BLAS, an alpha of zero reads neither A nor B.
        no_product = not (alpha and self.geometry.sizes[2])
        key = misaligned, overwritten, far, no_product, bool(beta), splittable
        selection = self._selections.get(key)
        if selection is None:
            selection = self._selections[key] = self._selector(key).select(
                self.geometry, self._room
            )
        self.workspace_bytes = selection.sizes.temporary_bytes
        return selection

    def _selector(self, circumstances: tuple[Any, ...]) -> Any:
        setup, arrangement = self._setup, self.geometry.arrangement
        stored = tuple([x and x.element for x in self._layouts])
        key = stored, arrangement, self._activation, self._weights, circumstances
        if known := setup.selectors.get(key):
            return known
        misaligned, overwritten, far, no_product, beta, splittable = circumstances
        elements = {name: x for name, x in zip(OPERANDS, stored, strict=True) if x}
        vectors = tuple(term for term in VECTORS if term.name in elements)
        form = CallForm(
            setup.element,
            setup.options.precision if splittable else "fma",
            elements,
            arrangement,
            Epilogue.of_call(vectors, beta, self._activation),
            misaligned,
            overwritten,
            self._weights if splittable else None,
            no_product,
            far,
        )
        return setup.selectors.setdefault(key, setup.new_selector(form, restricted=splittable))

    def _form_of(
        self, weights: Prepared, selection: Selection, placement: Placement, values: Scalars
    ) -> Any:
        """The weights after their passes, which run once; None if those raised their flag."""
        memory, session = buffer_of(weights), self._setup.session
        passes, sizes = selection.built.constants, selection.sizes.constants
        assert sizes
        forms, key = {} if memory.exposed else memory.forms, (passes.key, *sizes.launches)
        if key not in forms:
            queue, flag = (
                WorkQueue(session.new_queue(), session.device.limits),
                np.zeros(1, np.uint64),
            )
            with failing_as(Cause.LAUNCH):
                if memory.reached:  # A kernel of the caller's may have left no event.
                    (weights.queue or self._setup.work_queue.handle).finish()
                weights.finish()
            with session.preparing, failing_as(Cause.MEMORY):
                form = cl.Buffer(session.context, cl.mem_flags.READ_WRITE, sizes.workspace_bytes)
                call = BoundCall(passes, sizes, queue, (*placement.buffers, form), values)
                await_success(call())
                cl.enqueue_copy(queue.handle, flag, form)
                forms[key] = None if passes.schedule.guarded and flag[0] == call.ticket else form
        return forms[key]
