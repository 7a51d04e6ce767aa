"""Which way a product runs on one device, by where its operands live."""

from typing import Any

from pyopencl.array import Array

from gemmgen.errors import Cause, KernelError
from gemmgen.runtime.direct import InPlace, OnDevice
from gemmgen.runtime.operands import Operands
from gemmgen.runtime.product import Bound
from gemmgen.runtime.request import Request
from gemmgen.runtime.streamed import Streamed


class InPlaceWhileItFits:
    """Goes over to panels once the driver is short of memory. Nothing is written before that."""

    def __init__(self, request: Request, operands: Operands) -> None:
        self._request = request
        self._runner: InPlace | Streamed = InPlace(request, operands)

    def bind(self, operands: Operands, alpha: Any, beta: Any) -> Bound:
        try:
            return self._runner.bind(operands, alpha, beta)
        except KernelError as error:
            return self._go_over(error, operands).bind(operands, alpha, beta)

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        try:
            return self._runner.run(a, b, out, alpha, beta, bias)
        except KernelError as error:
            return self._go_over(error, Operands(a, b, out, bias)).run(a, b, out, alpha, beta, bias)

    def _go_over(self, error: KernelError, operands: Operands) -> Streamed:
        if error.cause != Cause.MEMORY or isinstance(self._runner, Streamed):
            raise error
        self._runner = streamed = Streamed(self._request, operands)
        return streamed


Runner = OnDevice | InPlaceWhileItFits | Streamed


def runner_for(request: Request, operands: Operands) -> Runner:
    if all(isinstance(x, Array) for x in operands if x is not None):
        return OnDevice(request, operands)
    if InPlace.suits(request, operands):
        return InPlaceWhileItFits(request, operands)
    return Streamed(request, operands)
