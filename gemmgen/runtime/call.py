"""A call whose shapes have been checked, for operands of one signature."""

from typing import Any

from gemmgen.device.discovery import require_unforked
from gemmgen.driver.session import Session
from gemmgen.errors import OptionError, ShapeError
from gemmgen.problem.geometry import result_shape
from gemmgen.problem.shapes import Problem
from gemmgen.problem.strides import Strided
from gemmgen.runtime import recording
from gemmgen.runtime.binder import Scalars
from gemmgen.runtime.execution import Execution
from gemmgen.runtime.operands import (
    Operands,
    require_bias_shape,
    require_writable,
)
from gemmgen.runtime.setup import Setup
from gemmgen.runtime.spread import Spread


class Call:
    __slots__ = ("_problem", "_shape", "execution", "setup")

    def __init__(self, setups: list[Setup], operands: Operands) -> None:
        self.setup = setup = setups[0]
        a, b, out = operands[:3]
        self._shape = shape = result_shape(a.shape, b.shape, None if out is None else out.shape)
        if (
            out is not None
            and not out.flags.forc
            and Strided(setup.result, shape, out.strides).overlaps_itself
        ):
            raise ShapeError("out has elements that share memory; pass an ordinary array")
        if operands[3] is not None:
            require_bias_shape(operands[3], b)
        self._problem: Problem | None = None
        self.execution: Any = None  # An empty result needs none.
        if all(shape):
            self.execution = (
                Spread(setups, operands, shape)
                if len(setups) > 1
                else Execution(setup, operands, shape)
            )

    def run(self, operands: Operands, scalars: Scalars) -> Any:
        """For operands whose signatures are known to match."""
        setup, out = self.setup, operands[2]
        if Session.forked:
            require_unforked()
        if out is None:
            if scalars[1]:
                raise OptionError("beta multiplies out, so a non-zero beta needs out=")
        elif setup.result_on_host:
            require_writable(out, operands)
        if not self.execution:
            empty = Strided.contiguous(setup.result, self._shape)
            return setup.new_result(empty, operands[0]) if out is None else out
        if recording.active:
            self._problem = self._problem or recording.problem_for(setup, operands, self._shape)
            recording.note(self._problem)
        result = self.execution.run(operands, scalars)
        return result if self._shape or out is not None or not setup.result_on_host else result[()]
