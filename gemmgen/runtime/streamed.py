"""Products with host operands: panel by panel, with copies beside the arithmetic."""

import threading
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
from pyopencl.array import Array

from gemmgen.driver.errors import failing_as
from gemmgen.errors import Cause, DeviceError, KernelError
from gemmgen.problem.formats import FLOAT32
from gemmgen.recent import Recent
from gemmgen.runtime.direct import OnDevice
from gemmgen.runtime.feeder import Absent, Feeder, element_on_device
from gemmgen.runtime.matrices import Matrices
from gemmgen.runtime.operands import Operands, device_view, signature
from gemmgen.runtime.prepared import buffer_of
from gemmgen.runtime.product import Bound
from gemmgen.runtime.request import Request
from gemmgen.runtime.round_trip import RoundTrip
from gemmgen.transfer import panels
from gemmgen.transfer.panels import Region, Sizes, Tenant
from gemmgen.transfer.staging import Staging

_LEAST_MEMORY = 2**10  # A failure with panels this small is not about their size.


class Streamed:
    def __init__(self, request: Request, operands: Operands) -> None:
        self._request = request
        self._lock = threading.RLock()
        self._on_host = operands.result_on_host
        self._memory = request.memory
        self._allocation = request.session.device.limits.allocation_bytes
        self._runners: Recent[object, OnDevice] = Recent(32)
        shaped = Matrices.of(operands, self._placeholder())
        self._whole = shaped.sizes
        self._tenants = self._tenants_of(shaped)
        self._round_trip: RoundTrip | None = None
        self._panel = self._choose_panel()

    def bind(self, operands: Operands, alpha: Any, beta: Any) -> Bound:
        """The kernels for the first panel, found without moving any data."""
        shaped = Matrices.of(operands, self._placeholder())
        while True:
            parts = self._feeder(shaped, None).outline(
                tuple(slice(0, size) for size in self._panel)
            )
            runner = self._runner(parts, last=self._panel[-1] >= self._whole[-1])
            try:
                return runner.bind(parts, alpha, beta)
            except KernelError as error:
                if error.cause != Cause.MEMORY:
                    raise
                with self._lock:
                    self._shrink(error)

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        operands = Operands(a, b, out, bias)
        result = self._request.new_result(self._on_host) if out is None else out
        shaped = Matrices.of(operands, result)
        with self._lock:
            self._run(shaped, alpha, beta, out is None)
        return result

    def _run(self, shaped: Matrices, alpha: Any, beta: Any, new_result: bool) -> None:
        todo = [tuple(slice(0, size) for size in self._whole[:-1])]
        while todo:
            try:
                with self._request.work_queue.staging() as staging:
                    staging.trim(self._memory)
                    if not self._in_one_trip(staging, shaped, alpha, beta, new_result):
                        shaped = self._safe_from_overwriting(shaped)
                        self._attempt(staging, shaped, todo, alpha, beta)
                    staging.trim()
                return
            except KernelError as error:
                failure = error.with_traceback(None)
            self._request.session.host_queue.renew()
            self._shrink(failure)

    def _in_one_trip(
        self, staging: Staging, shaped: Matrices, alpha: Any, beta: Any, new_result: bool
    ) -> bool:
        """False if the product is still to be made."""
        if self._panel != self._whole:
            return False
        if not self._round_trip:
            if not RoundTrip.suits(shaped.operands):
                return False
            outline = self._feeder(shaped, None).outline(
                tuple(slice(0, size) for size in self._whole)
            )
            runner = self._runner(outline, last=True)
            self._round_trip = RoundTrip(self._request, shaped.operands, outline, runner)
        self._round_trip.run(staging, shaped.operands, alpha, beta, new_result)
        return True

    def _attempt(
        self, staging: Staging, shaped: Matrices, todo: list[Region], alpha: Any, beta: Any
    ) -> None:
        """After a KernelError, `todo` holds the regions of the result that are still untouched."""
        regions = [part for region in todo for part in panels.regions(region, self._panel[:-1])]
        outcomes: list[Future[None] | None] = []
        feeder = self._feeder(shaped, staging)
        failure = None
        try:
            with failing_as(Cause.LAUNCH):
                for region in regions:
                    outcomes.append(
                        self._compute(staging, feeder, region, alpha, beta, len(regions) > 1)
                    )
        except KernelError as error:
            failure = error.with_traceback(None)
        finally:
            wait([outcome for outcome in outcomes if outcome])
        left = regions[len(outcomes) :]
        for region, outcome in zip(regions, outcomes, strict=False):
            if outcome and (late := outcome.exception()):
                if not isinstance(late, KernelError):
                    raise late
                failure = late
                left.append(region)
        todo[:] = left
        if failure:
            raise failure

    def _compute(
        self,
        staging: Staging,
        feeder: Feeder,
        region: Region,
        alpha: Any,
        beta: Any,
        more_follow: bool,
    ) -> Future[None] | None:
        """Every step of k for one region. The result's host memory changes only at the end."""
        k, queue = self._whole[-1], self._request.queue
        steps = list(panels.regions((slice(0, k),), self._panel[-1:])) if k else [(slice(0, 0),)]
        out, out_slot = feeder.panel("out", region + steps[0], filled=bool(beta))
        for step in steps:
            last = step is steps[-1]
            (a, a_slot), (b, b_slot) = (feeder.panel(name, region + step) for name in "ab")
            bias, bias_slot = feeder.panel("bias", region + step) if last else (None, None)
            runner = self._runner(Operands(a, b, out, bias), last)
            runner.run(a, b, out, alpha, beta if step is steps[0] else 1, bias)
            queue.flush()
            for slot in filter(None, (a_slot, b_slot, bias_slot, out_slot)):
                slot.last_use = out.events[0]
        if not out_slot:
            return None
        download = feeder.download_of(region + steps[0], out_slot, out.events[0])
        if more_follow and self._request.session.device.limits.opencl > (1, 0):
            out_slot.download = staging.downloader.start(download)
            return out_slot.download
        download()
        return None

    def _shrink(self, failure: KernelError) -> None:
        held = panels.held_bytes(self._tenants, self._panel, self._whole)
        # Some drivers say "out of resources" at the launch when they mean memory.
        if failure.cause not in (Cause.MEMORY, Cause.LAUNCH) or held < _LEAST_MEMORY:
            raise failure
        self._request.session.release_memory()
        self._memory = held // 2
        self._round_trip = None
        self._runners.clear()
        self._panel = self._choose_panel()

    def _choose_panel(self) -> Sizes:
        whole, memory = self._whole, self._memory
        panel = panels.choose_panel(whole, self._tenants, memory, self._allocation, self._on_host)
        self._room = max(self._request.memory - panels.held_bytes(self._tenants, panel, whole), 1)
        return panel

    def _runner(self, parts: Operands, last: bool) -> OnDevice:
        key = *map(signature, parts), last
        return self._runners.get(key) or self._runners.put(
            key, OnDevice(self._request.for_panel(parts.out, last, self._room), parts)
        )

    def _safe_from_overwriting(self, shaped: Matrices) -> Matrices:
        """One panel is uploaded before any of the result arrives. With more, inputs are copied."""
        if self._panel[:-1] == self._whole[:-1]:
            return shaped
        a, b, out, bias = shaped.operands
        if self._on_host:
            return shaped.without_overlap()
        if any(isinstance(x, Array) and buffer_of(x) == buffer_of(out) for x in (a, b, bias)):
            raise DeviceError("this product needs panels, so out must not share an input's buffer")
        return shaped

    def _tenants_of(self, shaped: Matrices) -> list[Tenant]:
        request = self._request
        splits = request.element.real == FLOAT32 and request.options.precision != "fma"
        copies = 1.5 if splits and request.session.device.limits.nvidia_sm else 0.125
        workspace = {"a": copies, "b": copies}
        if request.element.is_complex:
            workspace = {"a": copies + 1, "b": copies + 1, "out": 2.125}
        tenants = []
        for name, x in zip(Operands._fields, shaped.operands, strict=True):
            if isinstance(x, np.ndarray):
                size = element_on_device(request, name, k_is_cut=False).size
                wide = element_on_device(request, name, k_is_cut=True).size
                tenants.append(Tenant(shaped.axes(name), size, wide, workspace.get(name, 0)))
        return tenants

    def _feeder(self, shaped: Matrices, staging: Staging | None) -> Feeder:
        return Feeder(self._request, shaped, self._panel[-1] < self._whole[-1], staging)

    def _placeholder(self) -> Any:
        request = self._request
        if self._on_host:
            return np.broadcast_to(np.zeros((), request.result.dtype), request.shape)
        return device_view(request.queue, request.dense_result, Absent(request.dense_result))
