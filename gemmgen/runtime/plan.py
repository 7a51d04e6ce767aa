"""A product that is looked up, built and checked once, then called cheaply."""

from pathlib import Path
from typing import Any

from gemmgen.choice.selector import Selection
from gemmgen.codegen.profile import Profile
from gemmgen.driver.session import Session
from gemmgen.errors import DeviceError, DtypeError, KernelError, OptionError, ShapeError
from gemmgen.recent import Recent
from gemmgen.runtime import recording
from gemmgen.runtime.call import Call
from gemmgen.runtime.operands import NAMES, Operands, checked, signature
from gemmgen.runtime.resident import identity
from gemmgen.runtime.setup import Setup, setups_for

_NO_ARRAYS: dict[Any, Any] = {}


class Plan:
    """`plan(a, b, out)` multiplies operands that are laid out like those it was made for."""

    def __init__(self, setups: list[Setup], operands: Operands, alpha: Any, beta: Any) -> None:
        self._call = call = Call(setups, operands)
        self._scalar = scalar = call.setup.scalar
        self._scalars = scalar("alpha", alpha), scalar("beta", beta)
        self._bias = operands[3]
        self._signatures = tuple(map(signature, operands))
        self._siblings: Recent[object, Call] = Recent(16)
        self._selection: Selection | None = call.execution and call.execution.select(
            operands, self._scalars
        )
        self._follow_runner()

    @property
    def profile(self) -> Profile | None:
        """None if the result is empty, so that no kernel runs."""
        return self._selection.choice.profile if self._selection else None

    @property
    def origin(self) -> str:
        """What chose the profile: see docs/choice.md."""
        return self._selection.choice.origin if self._selection else "empty"

    @property
    def database(self) -> Path | None:
        return self._selection.choice.database if self._selection else None

    @property
    def source(self) -> str:
        return self._selection.schedule.source if self._selection else ""

    def __call__(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
    ) -> Any:
        scalars = self._scalars
        if alpha is not None:
            scalars = self._scalar("alpha", alpha), scalars[1]
        if beta is not None:
            scalars = scalars[0], self._scalar("beta", beta)
        if bias is None:
            bias = self._bias
        operands: Operands = a, b, out, bias
        # These very device arrays have been checked before.
        known = self._known.get((identity(a), identity(b), identity(out), identity(bias)))
        if not known:
            operands = checked(*operands)
            result = self._call_for(operands).run(operands, scalars)
        elif out is None or Session.forked or recording.active:
            result = self._call.run(operands, scalars)
        else:
            try:
                return self._runner.run(operands, scalars, known)
            except KernelError as error:
                failure = error.with_traceback(None)
            result = self._call.execution.recover(failure, operands, scalars)
        self._follow_runner()
        return result

    def _follow_runner(self) -> None:
        """A lack of memory replaces the runner."""
        runner: Any = getattr(self._call.execution, "runner", None)
        self._known, self._runner = getattr(runner, "known", _NO_ARRAYS), runner

    def _call_for(self, operands: Operands) -> Call:
        """Operands may differ from the plan's in their queue, and in whether `out` is given."""
        signatures = tuple(map(signature, operands))
        if signatures == self._signatures:
            return self._call
        if known := self._siblings.get(signatures):
            return known
        for name, given, planned in zip(NAMES, signatures, self._signatures, strict=True):
            if name != "out" or (given and planned):
                _require_same(name, given, planned)
        setup = self._call.setup
        options = setup.options._replace(dtype=setup.result.dtype)
        if options.device is None and setup.work_queue is setup.session.host_queue:
            options = options._replace(device=setup.session.handle)
        return self._siblings.put(signatures, Call(setups_for(operands, options), operands))


def _require_same(name: str, given: Any, planned: Any) -> None:
    advice = "; make a new plan, or call gemmgen.matmul"
    if given is None or planned is None:
        if given != planned:
            raise OptionError(f"the plan was made without {name}{advice}")
        return
    errors = {
        "shape": ShapeError,
        "strides": ShapeError,
        "dtype": DtypeError,
        "context": DeviceError,
    }
    for (what, error), found, wanted in zip(errors.items(), given, planned, strict=False):
        if (found is None) != (wanted is None) or found != wanted:
            raise error(f"{name} has the {what} {found}, but the plan is for {wanted}{advice}")
