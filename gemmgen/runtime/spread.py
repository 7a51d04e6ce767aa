"""One product over several devices, each with a share that fits its measured speed."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gemmgen.choice.selector import Selection
from gemmgen.runtime.binder import Scalars
from gemmgen.runtime.execution import Execution
from gemmgen.runtime.matrices import Matrices
from gemmgen.runtime.operands import Operands
from gemmgen.runtime.setup import Setup
from gemmgen.timing import sample
from gemmgen.transfer.panels import Region
from gemmgen.transfer.threads import Threads

# Large enough to fill each kind of device, and timed through the host like the real product.
_TRIAL_SIDE = {"gpu": 2048}
_TRIAL_SIDE_OTHERWISE = 512


class Spread:
    def __init__(self, setups: list[Setup], operands: Operands, shape: tuple[int, ...]) -> None:
        self._new_result: Callable[[], Any] = partial(np.empty, shape, setups[0].result.dtype)
        matrices = Matrices.of(operands, self._new_result())
        sizes = matrices.sizes
        axis = max(range(len(sizes) - 1), key=sizes.__getitem__)
        speeds = [_speed(setup) for setup in setups]
        ends = [round(sizes[axis] * total / sum(speeds)) for total in itertools.accumulate(speeds)]
        self._shares: list[tuple[Execution, Region]] = []
        for setup, start, end in zip(setups, [0, *ends], ends, strict=False):
            region = tuple(
                slice(start, end) if i == axis else slice(0, x) for i, x in enumerate(sizes)
            )
            if start < end:
                parts = matrices.parts(region)
                self._shares.append((Execution(setup, parts, parts[2].shape), region))

    def select(self, operands: Operands, scalars: Scalars) -> Selection:
        matrices = Matrices.of(operands, self._new_result())
        return [x.select(matrices.parts(region), scalars) for x, region in self._shares][0]  # noqa: RUF015

    def run(self, operands: Operands, scalars: Scalars) -> Any:
        result = self._new_result() if operands[2] is None else operands[2]
        matrices = Matrices.of(operands, result).without_overlap()
        with Threads(len(self._shares), "gemmgen-device") as threads:
            for share in [
                threads.start(x.run, matrices.parts(at), scalars) for x, at in self._shares
            ]:
                share.result()
        return result


def _speed(setup: Setup) -> float:
    side = _TRIAL_SIDE.get(setup.session.device.limits.kind, _TRIAL_SIDE_OTHERWISE)
    # Three matrices and their temporaries, in one panel.
    side = max(min(side, math.isqrt(setup.allowance.total // (12 * setup.result.size))), 1)
    speeds, key = setup.session.speeds, (setup.element, setup.options.precision, side)
    if key not in speeds:
        x = np.ones((side, side), setup.element.dtype)
        operands = x, x, np.empty((side, side), setup.result.dtype), None
        run = partial(Execution(setup, operands, x.shape).run, operands, (1, 0))
        speeds[key] = side**3 / min(sample(run, lambda: None) for _ in range(4))
    return speeds[key]
