"""From what the user says to one device."""

import os
from collections.abc import Iterable

import pyopencl as cl

from gemmgen.device.discovery import devices, record_of
from gemmgen.device.drivers import how_to_get_a_driver
from gemmgen.device.record import DESCRIBED, Device
from gemmgen.errors import DeviceError
from gemmgen.problem.formats import FLOAT32, FLOAT64, Element

DeviceSpec = str | int | Device | cl.Device | cl.CommandQueue | None


def select(spec: DeviceSpec, element: Element = FLOAT32, *, absent_too: bool = False) -> Device:
    """The device that `spec` names; without one, the environment's or the strongest."""
    if spec is None:
        spec = os.environ.get("GEMMGEN_DEVICE") or _from_pyopencl_ctx()
    if spec is None:
        return strongest(element)
    if isinstance(spec, cl.CommandQueue):
        spec = spec.device
    if isinstance(spec, cl.Device):
        return record_of(spec)
    if not isinstance(spec, Device | str | int):
        raise DeviceError(f"a device is a name, an index, a pyopencl device or a queue: {spec!r}")
    device = spec if isinstance(spec, Device) else _by_name(str(spec).strip())
    if not device.attached and not absent_too:
        raise DeviceError(f"{device} is not attached. {_choices(devices())}")
    return device


def strongest(element: Element = FLOAT32) -> Device:
    attached = devices()
    if not attached:
        raise DeviceError(how_to_get_a_driver())
    capable = [device for device in attached if supports(device, element)]
    return max(capable or attached, key=lambda device: _strength(device, element))


def supports(device: Device, element: Element) -> bool:
    if element.real == FLOAT64:
        return device.limits.float64
    return element.size >= 4 or device.limits.short_stores


def _strength(device: Device, element: Element) -> tuple[bool, bool, float, bool]:
    kind = device.limits.kind
    rate: float = device.limits.compute_units
    if kind == "gpu":  # Two runtimes report different clocks for one CPU, so only its cores count.
        architecture = device.limits.architecture
        rate *= architecture.lanes * architecture.rates[element.multiply_add]
        # An integrated GPU shares its power and its slower memory with the CPU.
        rate *= (device.clock_mhz or 1000) / (2 if device.unified_memory else 1)
    # Of two CPU runtimes, Intel's launches in a tenth of PoCL's time.
    quick = "Intel" in device.identity.platform
    return kind == "gpu", kind == "cpu", rate, quick


def _from_pyopencl_ctx() -> cl.Device | None:
    answers = os.environ.get("PYOPENCL_CTX")
    if not answers:
        return None
    try:
        return cl.choose_devices(interactive=False, answers=answers.split(":"))[0]
    except (cl.Error, RuntimeError) as error:
        raise DeviceError(f"PYOPENCL_CTX={answers}: {error}. {_choices(devices())}") from None


def _by_name(fragment: str) -> Device:
    attached = devices()
    for device in attached:
        if fragment == str(device.index):
            return device
    # A short number is an index that does not exist, not part of "H100".
    if not (fragment.lstrip("-").isdecimal() and len(fragment) < 3):
        for pool in (attached, list(DESCRIBED)):
            matches = _matching(fragment.casefold(), pool)
            if len({device.identity for device in matches}) > 1:
                raise DeviceError(f"{fragment!r} matches several devices. {_choices(matches)}")
            if matches:
                return matches[0]
    advice = "" if attached else "\n" + how_to_get_a_driver()
    raise DeviceError(
        f"no device matches {fragment!r}. {_choices([*attached, *DESCRIBED])}{advice}"
    )


def _matching(fragment: str, pool: list[Device]) -> list[Device]:
    exact = [d for d in pool if fragment in (d.name.casefold(), str(d).casefold())]
    return exact or [
        device
        for device in pool
        if fragment == device.limits.kind
        or fragment in f"{device.name}\n{device}".casefold()
        or (device.identity.platform == "PoCL" and fragment in "portable computing language")
    ]


def _choices(pool: Iterable[Device]) -> str:
    lines = [
        f"  {device.index}: {device}"
        if device.attached
        else f"  {device} (described, not attached)"
        for device in pool
    ]
    return "\n".join(["Choose by index or name:", *lines]) if lines else how_to_get_a_driver()
