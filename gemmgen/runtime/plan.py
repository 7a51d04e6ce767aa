"""A product that is looked up, built and checked once, then called cheaply."""

import math
from pathlib import Path
from typing import Any

from pyopencl.array import Array

from gemmgen.codegen.profile import Profile
from gemmgen.device.discovery import require_unforked
from gemmgen.driver.session import Session
from gemmgen.errors import DeviceError, DtypeError, OptionError, ShapeError
from gemmgen.recent import Recent
from gemmgen.runtime import recording
from gemmgen.runtime.direct import OnDevice
from gemmgen.runtime.operands import Operands, require_writable, signature
from gemmgen.runtime.product import Bound
from gemmgen.runtime.request import Options, requests_for
from gemmgen.runtime.runners import runner_for
from gemmgen.runtime.scalars import scalar_checker
from gemmgen.runtime.spread import Spread


class Plan:
    """`plan(a, b, out)` multiplies operands that are laid out like those it was made for."""

    def __init__(self, operands: Operands, alpha: Any, beta: Any, options: Options) -> None:
        requests = requests_for(operands, options)
        self._request = request = requests[0]
        self._options = options
        self.scalar = scalar_checker(request.element)
        alpha, beta = self.scalar("alpha", alpha), self.scalar("beta", beta)
        self._signature = tuple(map(signature, operands))
        self._alpha, self._beta = alpha, beta
        self.bias: Any = None
        self._siblings: Recent[object, Plan] = Recent(16)
        self._on_host = operands.result_on_host
        self._runner: Any = None
        self._bound: Bound | None = None
        if math.prod(request.shape):
            if len(requests) > 1:
                self._runner = Spread(requests, operands)
            else:
                self._runner = runner_for(request, operands)
            self._bound = self._runner.bind(operands, alpha, beta)
            self._problem = recording.problem_of(request, operands)
        self._on_device = self._runner if isinstance(self._runner, OnDevice) else None

    @property
    def profile(self) -> Profile | None:
        """None if the result is empty, so that no kernel runs."""
        return self._bound.choice.profile if self._bound else None

    @property
    def origin(self) -> str:
        """What chose the profile: see docs/database.md."""
        return self._bound.choice.origin if self._bound else "empty"

    @property
    def database(self) -> Path | None:
        return self._bound.choice.database if self._bound else None

    @property
    def source(self) -> str:
        return self._bound.executable.schedule.source if self._bound else ""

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
        if bias is None:
            bias = self.bias
        alpha = self._alpha if alpha is None else self.scalar("alpha", alpha)
        beta = self._beta if beta is None else self.scalar("beta", beta)
        runner = self._on_device
        if runner and (place := runner.placements.find(a, b, out, bias)):
            unwatched = not (Session.forked or recording.active)
            if unwatched and runner.repeat(place, a, b, out, alpha, beta, bias):
                return out
            return self.run(a, b, out, alpha, beta, bias)
        operands = Operands.checked(a, b, out, bias)
        signatures = tuple(map(signature, operands))
        plan = self if signatures == self._signature else self._sibling(operands, signatures)
        return plan.run(operands.a, operands.b, out, alpha, beta, operands.bias)

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        """The call itself, for operands whose signatures are known to match."""
        if Session.forked or recording.active or out is None:
            self._before_running(out, beta)
        if self._on_host and out is not None:
            require_writable(out, (a, b, bias))
        if self._runner:
            result = self._runner.run(a, b, out, alpha, beta, bias)
        else:
            result = self._request.new_result(self._on_host) if out is None else out
        return result[()] if self._on_host and out is None and not result.ndim else result

    def _before_running(self, out: Any, beta: Any) -> None:
        if Session.forked:
            require_unforked()
        if out is None and beta:
            raise OptionError("beta multiplies out, so a non-zero beta needs out=")
        if recording.active and self._runner:
            recording.note(self._problem)

    def _sibling(self, operands: Operands, signatures: tuple[Any, ...]) -> "Plan":
        """The plan for operands that differ only in their queue, or in whether `out` is given."""
        if known := self._siblings.get(signatures):
            return known
        for name, given, planned in zip(Operands._fields, signatures, self._signature, strict=True):
            if name != "out" or (given and planned):
                _require_same(name, given, planned)
        options = self._options._replace(dtype=self._request.result.dtype)
        if options.device is None and not any(isinstance(x, Array) for x in operands):
            options = options._replace(device=self._request.session.handle)
        return self._siblings.put(signatures, Plan(operands, self._alpha, 0, options))


def _require_same(
    name: str, given: tuple[Any, ...] | None, planned: tuple[Any, ...] | None
) -> None:
    advice = "; make a new plan, or call gemmgen.matmul"
    if given is None or planned is None:
        if given != planned:
            raise OptionError(f"the plan was made without {name}{advice}")
        return
    for what, found, wanted, error in zip(
        ("shape", "strides", "dtype", "context"),
        given,
        planned,
        (ShapeError, ShapeError, DtypeError, DeviceError),
        strict=False,
    ):
        if (found is None) != (wanted is None) or found != wanted:
            raise error(f"{name} has the {what} {found}, but the plan is for {wanted}{advice}")
