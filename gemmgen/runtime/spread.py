"""One product over several devices, each with a share that fits its measured speed."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

from gemmgen.runtime.matrices import Matrices
from gemmgen.runtime.operands import Operands, signature
from gemmgen.runtime.product import Bound
from gemmgen.runtime.request import Request
from gemmgen.runtime.runners import Runner, runner_for
from gemmgen.timing import sample
from gemmgen.transfer.panels import Region
from gemmgen.transfer.threads import Threads

# Large enough to fill each kind of device, and timed through the host like the real product.
_TRIAL_SIDE = {"gpu": 2048}
_TRIAL_SIDE_OTHERWISE = 512


class Spread:
    def __init__(self, requests: list[Request], operands: Operands) -> None:
        self._first = requests[0]
        shaped = Matrices.of(operands, self._first.new_result(on_host=True))
        sizes = shaped.sizes
        axis = max(range(len(sizes) - 1), key=sizes.__getitem__)
        speeds = [_speed(request) for request in requests]
        ends = [round(sizes[axis] * total / sum(speeds)) for total in itertools.accumulate(speeds)]
        self._runners: dict[object, Runner] = {}
        self._shares: list[tuple[Request, Region]] = []
        for request, start, end in zip(requests, [0, *ends], ends, strict=False):
            region = [slice(0, size) for size in sizes]
            region[axis] = slice(start, end)
            if start < end:
                self._shares.append((request, tuple(region)))

    def bind(self, operands: Operands, alpha: Any, beta: Any) -> Bound:
        shaped = Matrices.of(operands, self._first.new_result(on_host=True))
        bound = [x.bind(parts, alpha, beta) for x, parts in self._work(shaped)]
        return bound[0]

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        result = self._first.new_result(on_host=True) if out is None else out
        work = self._work(Matrices.of(Operands(a, b, out, bias), result).without_overlap())
        with Threads(len(work), "gemmgen-device") as threads:
            shares = [
                threads.start(runner.run, x.a, x.b, x.out, alpha, beta, x.bias)
                for runner, x in work
            ]
            for share in shares:
                share.result()
        return result

    def _work(self, shaped: Matrices) -> list[tuple[Runner, Operands]]:
        work = []
        for request, region in self._shares:
            parts = shaped.parts(region)
            key = request.session, *map(signature, parts)
            if key not in self._runners:
                self._runners[key] = runner_for(request.for_part(parts.out), parts)
            work.append((self._runners[key], parts))
        return work


def _speed(request: Request) -> float:
    side = _TRIAL_SIDE.get(request.session.device.limits.kind, _TRIAL_SIDE_OTHERWISE)
    # Three matrices and their temporaries, in one panel.
    side = max(min(side, math.isqrt(request.memory // (12 * request.result.size))), 1)
    speeds, key = request.session.speeds, (request.element, request.options.precision, side)
    if key not in speeds:
        x = np.ones((side, side), request.element.dtype)
        out = np.empty((side, side), request.result.dtype)
        runner = runner_for(request.for_part(out), Operands(x, x, out, None))
        run = partial(runner.run, x, x, out, 1, 0, None)
        speeds[key] = side**3 / min(sample(run, lambda: None) for _ in range(4))
    return speeds[key]
