"""Host operands that fit on the device whole, so that a call has only to copy and launch."""

from typing import Any

import numpy as np

from gemmgen.errors import Cause
from gemmgen.runtime.direct import OnDevice
from gemmgen.runtime.driver_errors import failing_as
from gemmgen.runtime.operands import Operands, device_layout
from gemmgen.runtime.request import Request
from gemmgen.runtime.transfers import Load


class RoundTrip:
    def __init__(
        self, request: Request, operands: Operands, outline: Operands, runner: OnDevice
    ) -> None:
        """`outline` is how `operands` lie on the device, and `runner` multiplies them there."""
        self._queue, self._staging = request.queue, request.session.staging
        self._runner = runner
        self._layouts = {
            name: device_layout(there)
            for name, x, there in zip(Operands._fields, operands, outline, strict=True)
            if isinstance(x, np.ndarray)
        }

    @staticmethod
    def suits(operands: Operands) -> bool:
        """Not a broadcast batch, of which only a part travels."""
        return all(all(x.strides[:-2]) for x in operands if isinstance(x, np.ndarray))

    def run(self, operands: Operands, alpha: Any, beta: Any) -> None:
        """The result's host memory changes only at the end."""
        there, slots, loads = operands._asdict(), [], {}
        with failing_as(Cause.LAUNCH):
            for name, layout in self._layouts.items():
                slots.append(slot := self._staging.idle_slot(name, 0, layout.bytes))
                loads[name] = Load(there[name], slot.buffer, layout)
                there[name] = slot.view(self._queue, layout)
            self._staging.up.upload(*(x for name, x in loads.items() if beta or name != "out"))
            [done] = self._runner.run(**there, alpha=alpha, beta=beta).events
            self._queue.flush()
        for slot in slots:
            slot.last_use = done
        if "out" in loads:
            self._staging.read_back(loads["out"], done)
