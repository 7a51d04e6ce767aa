"""A product on one device: which way it runs, and again with less memory if it has to."""

from collections.abc import Callable
from typing import Any

from gemmgen.choice.selector import Selection
from gemmgen.errors import KernelError
from gemmgen.problem.strides import Ints, Strided
from gemmgen.runtime.binder import Scalars
from gemmgen.runtime.memory import Allowance
from gemmgen.runtime.operands import Operands, device_layout, strided
from gemmgen.runtime.resident import InPlace, OnDevice
from gemmgen.runtime.setup import Setup
from gemmgen.runtime.streamed import Streamed, UnfinishedError


class Execution:
    __slots__ = ("_allowance", "_setup", "_shape", "runner")

    def __init__(self, setup: Setup, operands: Operands, shape: Ints) -> None:
        self._setup, self._shape = setup, shape
        self._start_over(operands, setup.allowance)

    def select(self, operands: Operands, scalars: Scalars) -> Selection:
        """Look up, build and check, without multiplying."""
        selection: Selection = self._persist(
            operands, lambda _: self.runner.select(operands, scalars)
        )
        return selection

    def run(self, operands: Operands, scalars: Scalars) -> Any:
        try:
            return self.runner.run(operands, scalars)
        except KernelError as error:
            failure = error.with_traceback(None)
        return self.recover(failure, operands, scalars)

    def recover(self, failure: KernelError, operands: Operands, scalars: Scalars) -> Any:
        def again(last: KernelError | None) -> Any:
            if isinstance(last, UnfinishedError):
                return self.runner.finish(last.work, scalars)
            return self.runner.run(operands, scalars)

        return self._persist(operands, again, failure)

    def _persist(
        self, operands: Operands, attempt: Callable[[Any], Any], failure: KernelError | None = None
    ) -> Any:
        while True:
            if failure:
                self._start_over(
                    operands, self._allowance.after(failure, self.runner, self._setup.session)
                )
            try:
                return attempt(failure)
            except KernelError as error:
                failure = error.with_traceback(None)  # Its frames hold the buffers.

    def _start_over(self, operands: Operands, allowance: Allowance) -> None:
        setup = self._setup
        describe = device_layout if setup.all_on_device else strided
        layouts = [None if x is None else describe(x) for x in operands]
        if operands[2] is None:
            layouts[2] = Strided.contiguous(setup.result, self._shape)
        runner: Any = None
        if setup.all_on_device:
            runner = OnDevice(setup, layouts, allowance.workspace)
        elif setup.may_work_in_place and not allowance.in_panels:
            runner = InPlace.if_it_fits(setup, operands, layouts, allowance.workspace)
        if runner is None:
            result = Strided.contiguous(setup.result, self._shape)
            runner = Streamed(setup, operands, result, allowance)
        self.runner, self._allowance = runner, allowance
