"""The device buffers that host operands pass through, kept from call to call."""

from concurrent.futures import Future, wait
from dataclasses import dataclass, field

import pyopencl as cl
from pyopencl.array import Array

from gemmgen.device.limits import Limits
from gemmgen.driver.errors import await_success
from gemmgen.errors import DeviceError
from gemmgen.problem.strides import Strided
from gemmgen.recent import Recent
from gemmgen.runtime.operands import device_view
from gemmgen.transfer.channel import Channel, Load
from gemmgen.transfer.threads import Threads

_SHARE_KEPT = 16  # Between calls, no more than this fraction of the device's memory is kept.
_VIEWS_KEPT = 64


@dataclass
class Slot:
    buffer: cl.Buffer
    size: int
    last_use: cl.Event | None = None
    download: Future[None] | None = None
    _views: Recent[object, Array] = field(default_factory=lambda: Recent(_VIEWS_KEPT))

    def view(self, key: object, queue: cl.CommandQueue, layout: Strided) -> Array:
        """The same array for the same key, because a call on known arrays is cheaper."""
        known = self._views.get(key)
        if known is None:
            known = self._views.put(key, device_view(queue, layout, self.buffer))
        return known

    def await_idle(self) -> None:
        if self.download:
            wait([self.download])
        if self.last_use:
            self.last_use.wait()
        self.last_use = self.download = None


class Staging:
    """One call at a time may use it."""

    def __init__(self, context: cl.Context, handle: cl.Device, limits: Limits) -> None:
        self.up = Channel(context, handle, limits)
        self.down = Channel(context, handle, limits)
        self.downloader = Threads(1, "gemmgen-download")
        self._context = context
        self._most_kept = limits.global_bytes // _SHARE_KEPT
        self._slots: dict[tuple[str, int], Slot] = {}
        self._held = 0

    def idle_slot(self, name: str, turn: int, size: int) -> Slot:
        slot = self._slots.pop((name, turn), None)
        if slot and (slot.last_use or slot.download):
            slot.await_idle()
        if not slot or slot.size < size:
            slot = None  # Freed before its successor is allocated.
            size = max(size, 16)
            slot = Slot(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size), size)
            self._held = size + sum(other.size for other in self._slots.values())
        self._slots[name, turn] = slot
        return slot

    def read_back(self, load: Load, done: cl.Event) -> None:
        """If the kernel fails, the host array is untouched."""
        await_success(done)
        try:
            self.down.download(load, done)
        except cl.Error as error:  # Part of it may have arrived, so there is no retry.
            raise DeviceError(f"the result could not be read back: {error}") from None

    def trim(self, most: int | None = None) -> None:
        if self._held > (self._most_kept if most is None else most):
            self._slots, self._held = {}, 0

    def close(self) -> None:
        """Wait for the copies that are under way: they write to the caller's arrays."""
        self.downloader.shutdown(cancel_futures=True)
        self.up.close()
        self.down.close()
