"""Products with host operands: panel by panel, with copies beside the arithmetic."""

from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pyopencl.array import Array

from gemmgen.choice.selector import Selection
from gemmgen.driver.errors import failing_as
from gemmgen.errors import Cause, DeviceError, KernelError
from gemmgen.problem.epilogue import OPERANDS
from gemmgen.problem.formats import Element
from gemmgen.problem.strides import Ints, Strided
from gemmgen.runtime.binder import Binder, Placement, Scalars
from gemmgen.runtime.matrices import Matrices
from gemmgen.runtime.memory import Allowance
from gemmgen.runtime.operands import Operands, device_layout
from gemmgen.runtime.placement import place
from gemmgen.runtime.prepared import buffer_of, is_prepared
from gemmgen.runtime.setup import Setup
from gemmgen.transfer import panels
from gemmgen.transfer.channel import Load
from gemmgen.transfer.chunks import layout_for
from gemmgen.transfer.panels import HostOperand, Region
from gemmgen.transfer.staging import Staging, staging_of

_OUT = OPERANDS.index("c")


class Work(NamedTuple):
    result: Any
    is_new: bool  # The caller gave no `out`, so a failure can spoil nothing of theirs.
    matrices: Matrices
    untouched: list[Region]  # Of the result.


class UnfinishedError(KernelError):
    """A failure after which smaller panels can finish `work`."""

    work: Work


class _PanelShape(NamedTuple):
    """What the panels of one shape share."""

    binder: Binder
    extents: list[tuple[int, int] | None]  # Of the parts that are device arrays.
    # For each host part: its position, which of its values travel, and how they arrive.
    travellers: list[tuple[int, Any, Strided]]


class Streamed:
    retries_launches = True  # The caller's memory changes only once a panel is complete.

    def __init__(
        self, setup: Setup, operands: Operands, result: Strided, allowance: Allowance
    ) -> None:
        self._setup, self._result, self._total = setup, result, allowance.total
        blank = np.broadcast_to(np.zeros((), result.element.dtype), result.shape)
        matrices = Matrices.of(operands, blank)
        self._whole = whole = matrices.sizes
        self._axes = [
            matrices.axes(i) if x is not None else () for i, x in enumerate(matrices.operands)
        ]
        hosts = [
            HostOperand(
                self._axes[i], self._element(i, False).size, self._element(i, True).size, share
            )
            for i, (x, share) in enumerate(
                zip(matrices.operands, setup.workspace_shares, strict=True)
            )
            if (setup.result_on_host if i == _OUT else isinstance(x, np.ndarray))
        ]
        allocation = setup.session.device.limits.allocation_bytes
        self._panel = panels.choose_panel(
            whole, hosts, allowance.total, allocation, setup.result_on_host
        )
        self.operand_bytes = panels.held_bytes(hosts, self._panel, whole)
        self._room = max(min(allowance.workspace, setup.allowance.total - self.operand_bytes), 1)
        steps = (
            panels.regions((slice(0, whole[-1]),), self._panel[-1:])
            if whole[-1]
            else [(slice(0, 0),)]
        )
        self._steps = list(steps)
        self._regions = list(
            panels.regions(tuple(slice(0, x) for x in whole[:-1]), self._panel[:-1])
        )
        self._shapes: dict[object, _PanelShape] = {}

    @property
    def workspace_bytes(self) -> int:
        return max((x.binder.workspace_bytes for x in list(self._shapes.values())), default=0)

    def select(self, operands: Operands, scalars: Scalars) -> Selection:
        """For the first panel, without moving any data."""
        parts = self._parts(self._work(operands).matrices, self._regions[0], self._steps[0])
        shape = self._shape_of(parts, last=len(self._steps) == 1)
        return shape.binder.select(place(parts, shape.extents, self._setup.session), scalars)

    def run(self, operands: Operands, scalars: Scalars) -> Any:
        return self._multiply(self._work(operands), self._regions, scalars)

    def finish(self, work: Work, scalars: Scalars) -> Any:
        regions = [x for region in work.untouched for x in panels.regions(region, self._panel[:-1])]
        return self._multiply(work, regions, scalars)

    def _work(self, operands: Operands) -> Work:
        out = operands[_OUT]
        result = self._setup.new_result(self._result, operands[0]) if out is None else out
        return Work(result, out is None, Matrices.of(operands, result), [])

    def _multiply(self, work: Work, regions: list[Region], scalars: Scalars) -> Any:
        if len(self._regions) > 1:  # A single region is uploaded before any of the result arrives.
            work = work._replace(matrices=self._safe_from_overwriting(work.matrices))
        downloads: list[Future[None] | None] = []
        try:
            with (
                staging_of(self._setup.work_queue, self._total) as staging,
                failing_as(Cause.LAUNCH),
            ):
                try:
                    for region in regions:
                        downloads.append(
                            self._region(staging, work, region, scalars, len(regions) > 1)
                        )
                finally:
                    wait(list(filter(None, downloads)))
                    errors = [x and x.exception() for x in downloads]
                    for error in errors:
                        if error and not isinstance(error, KernelError):
                            raise error  # Part of its region may have been written.
                if late := next(filter(None, errors), None):
                    raise late
        except KernelError as error:
            unfinished = UnfinishedError(*error.args)
        else:
            return work.result
        done = [not (x and x.exception()) for x in downloads] + [False] * len(regions)
        unfinished.work = work._replace(
            untouched=[x for x, ok in zip(regions, done, strict=False) if not ok]
        )
        raise unfinished

    def _region(
        self, staging: Staging, work: Work, region: Region, scalars: Scalars, overlaps: bool
    ) -> Future[None] | None:
        """Every step of k for one region. With `overlaps`, another thread fetches the result."""
        setup, (alpha, beta), result = self._setup, scalars, None
        for step in self._steps:
            parts = self._parts(work.matrices, region, step)
            shape = self._shape_of(parts, last=step is self._steps[-1])
            placed = place(parts, shape.extents, setup.session)
            buffers, slots, loads = list(placed.buffers), [], []
            for position, index, layout in shape.travellers:
                where = [(region + step)[axis] for axis in self._axes[position]]
                slot, filled = staging.slot_for(position, where, layout.bytes)
                load = Load(parts[position][index], slot.buffer, layout)
                if position == _OUT:
                    result = load, slot
                if not filled and (beta or position != _OUT):
                    loads.append(load)
                buffers[position] = slot.buffer
                slots.append(slot)
            staging.up.upload(*loads)
            call = shape.binder.bind(Placement(buffers, *placed[1:]), (alpha, beta), parts)
            done = call([event for x in parts if isinstance(x, Array) for event in x.events])
            for slot in slots:
                slot.last_use = done
            setup.work_queue.handle.flush()
            if isinstance(parts[_OUT], Array):
                parts[_OUT].events[:] = [done]
            beta = 1
        if not result:
            return None
        download = partial(staging.read_back, result[0], done, work.is_new)
        if overlaps and setup.session.device.limits.opencl > (1, 0):
            result[1].download = staging.downloader.start(download)
            return result[1].download
        download()
        for slot in slots:
            slot.last_use = None
        return None

    def _parts(self, matrices: Matrices, region: Region, step: Region) -> Operands:
        parts = matrices.operands if self._panel == self._whole else matrices.parts(region + step)
        # The epilogue's vectors apply once, after the last step of k.
        return parts if step is self._steps[-1] else (*parts[:3], *[None] * (len(parts) - 3))

    def _shape_of(self, parts: Operands, last: bool) -> _PanelShape:
        key = last, *[x is not None and x.shape for x in parts]
        if known := self._shapes.get(key):
            return known
        layouts: list[Strided | None] = [
            device_layout(x) if isinstance(x, Array) else None for x in parts
        ]
        extents, travellers = [x and x.extent for x in layouts], []
        for position, part in enumerate(parts):
            if isinstance(part, np.ndarray):
                # What a broadcast repeats travels only once.
                index = tuple(
                    slice(None if x or position == _OUT else 1) for x in part.strides[:-2]
                )
                stored = layout_for(part[index], self._element(position, len(self._steps) > 1))
                sizes = zip(part.shape, stored.shape, stored.strides, strict=True)
                strides: Ints = tuple(stride if size == kept else 0 for size, kept, stride in sizes)
                layouts[position] = Strided(stored.element, part.shape, strides)
                travellers.append((position, index, stored))
        setup = self._setup
        weights = (
            setup.weights if setup.weights and is_prepared(parts[setup.weights == "b"]) else None
        )
        binder = Binder(
            setup, layouts, setup.options.activation if last else None, weights, self._room
        )
        return self._shapes.setdefault(key, _PanelShape(binder, extents, travellers))

    def _element(self, position: int, k_is_cut: bool) -> Element:
        """On the device. Sums that wait for the next panel of k keep their full precision."""
        element = self._setup.element
        if position == _OUT and not k_is_cut:
            return self._setup.result
        return element if position < _OUT else element.accumulator

    def _safe_from_overwriting(self, matrices: Matrices) -> Matrices:
        if self._setup.result_on_host:
            return matrices.without_overlap()
        buffers = [buffer_of(x) for x in matrices.operands if isinstance(x, Array)]
        if buffers.count(buffer_of(matrices.operands[_OUT])) > 1:
            raise DeviceError("this product needs panels, so out must not share an input's buffer")
        return matrices
