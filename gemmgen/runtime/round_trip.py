"""Host operands that fit on the device whole, so that a call has only to copy and launch."""

from typing import Any

import numpy as np
import pyopencl as cl

from gemmgen.driver.errors import translated
from gemmgen.errors import Cause
from gemmgen.runtime.direct import OnDevice
from gemmgen.runtime.operands import Operands, device_layout
from gemmgen.runtime.request import Request
from gemmgen.transfer.channel import Load
from gemmgen.transfer.staging import Staging


class RoundTrip:
    def __init__(
        self, request: Request, operands: Operands, outline: Operands, runner: OnDevice
    ) -> None:
        """`outline` is how `operands` lie on the device, and `runner` multiplies them there."""
        self._request = request
        self._runner = runner
        self._key = object()
        self._travellers = [
            (position, Operands._fields[position], device_layout(outline[position]))
            for position, x in enumerate(operands)
            if isinstance(x, np.ndarray)
        ]

    @staticmethod
    def suits(operands: Operands) -> bool:
        """Not a broadcast batch, of which only a part travels."""
        return all(all(x.strides[:-2]) for x in operands if isinstance(x, np.ndarray))

    def run(
        self, staging: Staging, operands: Operands, alpha: Any, beta: Any, new_result: bool
    ) -> None:
        """After a KernelError, only a `new_result` may have changed."""
        there, queue = list(operands), self._request.queue
        slots, inputs, result = [], [], None
        try:
            for position, name, layout in self._travellers:
                slots.append(slot := staging.idle_slot(name, 0, layout.bytes))
                load = Load(operands[position], slot.buffer, layout)
                there[position] = slot.view(self._key, queue, layout)
                if name == "out":
                    result = load
                if beta or name != "out":
                    inputs.append(load)
            staging.up.upload(*inputs)
            a, b, out, bias = there
            [done] = self._runner.run(a, b, out, alpha, beta, bias).events
            for slot in slots:
                slot.last_use = done
            queue.flush()
            if not result:
                return
            if new_result:
                staging.down.download(result, done)
            else:
                staging.read_back(result, done)
        except cl.Error as error:
            raise translated(error, Cause.LAUNCH) from None
        for slot in slots:
            slot.last_use = None
