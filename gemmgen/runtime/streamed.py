"""Products with host operands: panel by panel, with copies beside the arithmetic."""

from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pyopencl.array import Array

from gemmgen.choice.selector import Selection
from gemmgen.driver.errors import failing_as
from gemmgen.errors import Cause, DeviceError, KernelError
from gemmgen.problem.formats import Element
from gemmgen.problem.strides import Strided
from gemmgen.runtime.binder import Binder
from gemmgen.runtime.matrices import as_matrices, own_axes, parts_of, sizes_of, without_overlap
from gemmgen.runtime.operands import OUT, Operands, strided
from gemmgen.runtime.prepared import buffer_of
from gemmgen.runtime.scalars import Scalars
from gemmgen.runtime.setup import Allowance, Setup
from gemmgen.transfer import panels
from gemmgen.transfer.channel import Load
from gemmgen.transfer.chunks import layout_for
from gemmgen.transfer.panels import HostOperand, Region
from gemmgen.transfer.staging import Staging, staging_of


class Work(NamedTuple):
    result: Any
    is_new: bool  # The caller gave no `out`, so a failure can spoil nothing of theirs.
    matrices: Operands
    regions: list[Region]  # The regions of the result that are still to be computed.


class UnfinishedError(KernelError):
    """A failure after which smaller panels can finish `work`."""

    work: Work


class _PanelBinder(Binder):
    """Binds the panels of one shape. Only the last step of k applies the activation."""

    def __init__(
        self, setup: Setup, parts: Operands, room: int, last: bool, k_is_cut: bool
    ) -> None:
        layouts = [strided(x) if isinstance(x, Array) else None for x in parts]
        # For each host part: its position, the index of the values to copy, and their layout.
        self.copies: list[tuple[int, Any, Strided]] = []
        for position, part in enumerate(parts):
            if isinstance(part, np.ndarray):
                # What a broadcast repeats is copied only once.
                index = tuple(slice(None if x or position == OUT else 1) for x in part.strides[:-2])
                stored = layout_for(part[index], _element(setup, position, k_is_cut))
                sizes = zip(part.shape, stored.shape, stored.strides, strict=True)
                strides = tuple(stride if size == kept else 0 for size, kept, stride in sizes)
                layouts[position] = Strided(stored.element, part.shape, strides)
                self.copies.append((position, index, stored))
        super().__init__(setup, layouts, room, activates=last)
        for position, _, _ in self.copies:
            self.extents[position] = None  # The staging provides this part's buffer.


class Streamed:
    def __init__(
        self, setup: Setup, operands: Operands, result: Strided, allowance: Allowance
    ) -> None:
        self._setup, self._result, self._total = setup, result, allowance.total
        a, b, _, *vectors = operands
        blank = np.broadcast_to(np.zeros((), result.element.dtype), result.shape)
        matrices = as_matrices((a, b, blank, *vectors))
        self._whole = whole = sizes_of(matrices)
        self._axes, hosts = {}, []
        for i, x in enumerate(matrices):
            if setup.result_on_host if i == OUT else isinstance(x, np.ndarray):
                self._axes[i] = own_axes(matrices, i)
                sizes = _element(setup, i, False).size, _element(setup, i, True).size
                hosts.append(HostOperand(self._axes[i], *sizes, setup.workspace_shares[i]))
        allocation = setup.session.device.limits.allocation_bytes
        self._panel = panel = panels.choose_panel(
            whole, hosts, allowance.total, allocation, setup.result_on_host
        )
        self.operand_bytes = panels.held_bytes(hosts, panel, whole)
        self._room = max(min(allowance.workspace, setup.allowance.total - self.operand_bytes), 1)
        *region, k = (slice(0, size) for size in whole)
        self._regions = list(panels.regions(tuple(region), panel[:-1]))
        self._steps = list(panels.regions((k,), panel[-1:])) if k.stop else [(k,)]
        self._binders: dict[object, _PanelBinder] = {}

    @property
    def workspace_bytes(self) -> int:
        return max((x.workspace_bytes for x in list(self._binders.values())), default=0)

    def select(self, operands: Operands, scalars: Scalars) -> Selection:
        """The kernels for the first panel, found without moving any data."""
        binder, parts = self._panel_at(self._work(operands), self._regions[0], self._steps[0])
        return binder.select(parts, scalars)

    def run(self, operands: Operands, scalars: Scalars) -> Any:
        return self._multiply(self._work(operands), scalars)

    def finish(self, work: Work, scalars: Scalars) -> Any:
        """Compute what a runner with larger panels has left."""
        regions = [x for region in work.regions for x in panels.regions(region, self._panel[:-1])]
        return self._multiply(work._replace(regions=regions), scalars)

    def _work(self, operands: Operands) -> Work:
        whole = self._setup.with_result(operands, self._result)
        return Work(whole[OUT], operands[OUT] is None, as_matrices(whole), self._regions)

    def _multiply(self, work: Work, scalars: Scalars) -> Any:
        setup = self._setup
        if len(self._regions) > 1:  # A single region is uploaded before any of the result arrives.
            work = work._replace(matrices=self._safe_from_overwriting(work.matrices))
        downloads: list[Future[None] | None] = []
        try:
            with staging_of(setup.work_queue, self._total) as staging, failing_as(Cause.LAUNCH):
                for region in work.regions:
                    downloads.append(self._compute(staging, work, region, scalars))
                for download in filter(None, downloads):
                    download.result()
            return work.result
        except KernelError as error:
            if error.cause == Cause.LAUNCH and scalars[1] and not setup.result_on_host:
                raise  # Earlier launches may have changed part of the region: beta must not repeat.
            unfinished = UnfinishedError(*error.args)
        # The staging has been closed, so each download has ended or has been cancelled.
        left = work.regions[len(downloads) :]
        for region, each in zip(work.regions, downloads, strict=False):
            if each and (each.cancelled() or isinstance(each.exception(), KernelError)):
                left.append(region)
            elif each:
                each.result()  # Any other error is final: part of the region may have arrived.
        unfinished.work = work._replace(regions=left)
        raise unfinished

    def _compute(
        self, staging: Staging, work: Work, region: Region, scalars: Scalars
    ) -> Future[None] | None:
        """Every step of k for one region. If there are several, another thread fetches each."""
        setup, (alpha, beta), result = self._setup, scalars, None
        for step in self._steps:
            binder, parts = self._panel_at(work, region, step)
            placement, slots, loads = binder.place(parts), [], []
            for position, index, layout in binder.copies:
                where = [(region + step)[axis] for axis in self._axes[position]]
                slot, filled = staging.slot_for(position, (where, layout), layout.bytes)
                load = Load(parts[position][index], slot.buffer, layout)
                if position == OUT:
                    result, result_slot = load, slot
                if not filled and (beta or position != OUT):
                    loads.append(load)
                placement.buffers[position] = slot.buffer
                slots.append(slot)
            staging.up.upload(*loads)
            call = binder.bind(placement, (alpha, beta), parts)
            done = call([event for x in parts if isinstance(x, Array) for event in x.events])
            for slot in slots:
                slot.last_use = done
            setup.work_queue.handle.flush()
            beta = 1
        if not result:
            parts[OUT].events[:] = [done]
            return None
        download = partial(staging.read_back, result, done, work.is_new)
        if len(work.regions) > 1 and setup.session.device.limits.opencl > (1, 0):
            result_slot.download = staging.downloader.start(download)
            return result_slot.download
        download()
        for slot in slots:
            slot.last_use = None
        return None

    def _panel_at(self, work: Work, region: Region, step: Region) -> tuple[_PanelBinder, Operands]:
        parts, last = work.matrices, step is self._steps[-1]
        if self._panel != self._whole or region != self._regions[0]:
            parts = parts_of(parts, region + step)
        if not last:  # The epilogue's vectors apply once, after the last step of k.
            parts = tuple(x if i <= OUT else None for i, x in enumerate(parts))
        key = last, *[x is not None and x.shape for x in parts]
        if key not in self._binders:
            k_is_cut = len(self._steps) > 1
            self._binders[key] = _PanelBinder(self._setup, parts, self._room, last, k_is_cut)
        return self._binders[key], parts

    def _safe_from_overwriting(self, matrices: Operands) -> Operands:
        if self._setup.result_on_host:
            return without_overlap(matrices)
        buffers = [buffer_of(x) for x in matrices if isinstance(x, Array)]
        if buffers.count(buffer_of(matrices[OUT])) > 1:
            raise DeviceError("this product needs panels, so out must not share an input's buffer")
        return matrices


def _element(setup: Setup, position: int, k_is_cut: bool) -> Element:
    """An operand's element on the device. Sums that wait for more of k keep full precision."""
    if position == OUT and not k_is_cut:
        return setup.result
    return setup.element if position < OUT else setup.element.accumulator
