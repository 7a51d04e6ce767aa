"""The device buffers that host operands pass through, kept from call to call."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import pyopencl as cl

from gemmgen.device.limits import Limits
from gemmgen.runtime.transfers import Channel

_SHARE_KEPT = 16  # Between calls, no more than this fraction of the device's memory is kept.


@dataclass
class Slot:
    buffer: cl.Buffer
    size: int
    last_use: cl.Event | None = None
    download: Future[None] | None = None

    def await_idle(self) -> None:
        if self.download:
            wait([self.download])
        if self.last_use:
            self.last_use.wait()
        self.last_use = self.download = None


class Staging:
    """One call at a time may use it, under `lock`."""

    def __init__(self, context: cl.Context, handle: cl.Device, limits: Limits) -> None:
        self.lock = threading.Lock()
        self.up = Channel(context, handle, limits)
        self.down = Channel(context, handle, limits)
        self.downloader = ThreadPoolExecutor(1, "gemmgen-download")
        self._context = context
        self._most_kept = limits.global_bytes // _SHARE_KEPT
        self._slots: dict[tuple[str, int], Slot] = {}

    def idle_slot(self, name: str, turn: int, size: int) -> Slot:
        slot = self._slots.pop((name, turn), None)
        if slot:
            slot.await_idle()
        if not slot or slot.size < size:
            slot = None  # Freed before its successor is allocated.
            size = max(size, 16)
            slot = Slot(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size), size)
        self._slots[name, turn] = slot
        return slot

    def trim(self, most: int | None = None) -> None:
        if sum(slot.size for slot in self._slots.values()) > (
            self._most_kept if most is None else most
        ):
            self._slots.clear()
