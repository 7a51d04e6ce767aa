"""Describes a kernel in plain values, and generates or runs it.

The render, assembly and driver tests reach gemmgen's internals through this module alone.
"""

from dataclasses import dataclass, replace

import pyopencl as cl
from helpers import GPU, H100, described

import gemmgen
from gemmgen.codegen.gemm import CallForm
from gemmgen.codegen.profile import FAMILIES
from gemmgen.codegen.rules import refusals, require_valid
from gemmgen.codegen.scheduling import PASS_ITEMS, Parts, Recipe, make_schedule
from gemmgen.device import discovery
from gemmgen.device.record import DESCRIBED
from gemmgen.driver.programs import Programs
from gemmgen.driver.session import own_session
from gemmgen.errors import Cause, KernelError
from gemmgen.problem.epilogue import BIAS, Epilogue
from gemmgen.problem.formats import float_element
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.verify.verification import verify

FAMILY_NAMES = frozenset(FAMILIES)
# The most local memory that the hardware gives one work-group, by compute capability.
NVIDIA_LOCAL_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_TARGETS = {
    "rv710": DESCRIBED[0].limits,
    "cpu": replace(GPU, kind="cpu", compute_units=4, vector_width=8, dedicated_local=False),
    "gpu": GPU,
    **{
        f"sm_{sm}": replace(H100, nvidia_sm=sm, local_bytes=kib * 1024)
        for sm, kib in NVIDIA_LOCAL_KIB.items()
    },
}
_FALLBACK = gemmgen.Profile.parse("blocked:")


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    local_size: tuple
    rewrite: object  # None, or what gemmgen does to the driver's binary.


@dataclass(frozen=True)
class Case:
    target: str  # "rv710", "cpu", "gpu", or an NVIDIA architecture such as "sm_80"
    profile: str
    dtype: str
    layout: str = "NN"
    shape: str = "512"
    result: str | None = None  # The dtype of C, if it is not the operands'.
    beta: bool = False
    bias: str | None = None  # "row" or "column"
    activation: str | None = None
    wide: bool = False  # 64-bit indices
    prepared: bool = False  # B has been through gemmgen.prepare.

    def kernels(self):
        """The family's kernel and its passes, without the kernel that it falls back on."""
        recipe = self.recipe()
        profile, launches = recipe.profile, make_schedule(recipe).all_launches
        found = (
            Kernel(x.kernel.name, x.kernel.source, x.local_size, x.kernel.rewrite) for x in launches
        )
        own = f"gemm_{profile.family}"
        kept = [x for x in dict.fromkeys(found) if x.name == own or not x.name.startswith("gemm_")]
        return sorted(kept, key=lambda kernel: kernel.name != own)

    def default_profiles(self, **fields):
        """The first guesses of this profile's family, for this target, dtype and precision."""
        profile, problem, limits = self._request()
        guesses = (replace(x, **fields) for x in profile.defaults(problem.kind, limits))
        return [str(x) for x in guesses if not refusals(x, problem.kind, limits)]

    def runs_on(self, device):
        """An NVIDIA GPU also runs what was generated for an older one, if the rules allow it."""
        profile, problem, limits = self._request()
        return (
            device.limits.kind == limits.kind
            and device.limits.nvidia_sm >= limits.nvidia_sm
            and not refusals(profile, problem.real.kind, device.limits)
        )

    def run(self, device):
        """Runs exactly the target's kernels on `device`, and raises unless they match NumPy."""
        session = own_session(device)
        verify(session.queue, session.programs, self.recipe(), PASS_ITEMS)

    def _request(self):
        profile, element = gemmgen.Profile.parse(self.profile), float_element(self.dtype)
        precision = profile.scheme(element.real).precision
        problem = Problem(Shape.parse(self.shape), element, self.layout, precision)
        return profile, problem, _TARGETS[self.target]

    def recipe(self):
        profile, problem, limits = self._request()
        require_valid(profile, problem.real.kind, limits)
        form, result = (
            CallForm.dense(problem, limits.kind != "cpu"),
            float_element(self.result or self.dtype),
        )
        vectors = (BIAS._replace(takes=self.bias),) if self.bias else ()
        form = form._replace(
            stored={**form.stored, "c": result, "bias": result},
            arrangement=form.arrangement._replace(
                orders=form.arrangement.orders + "N" * len(vectors)
            ),
            epilogue=Epilogue.of_call(vectors, self.beta, self.activation),
            weights="b" if self.prepared else None,
            wide=self.wide,
        )
        in_kernel = profile.resources(problem.element.real).parts_added_up(limits)
        parts = Parts.KERNEL if profile.split_k <= in_kernel else Parts.PASS
        parts = Parts.NONE if profile.split_k == 1 else parts
        return Recipe(form, limits, replace(profile, split_k=1), parts, _FALLBACK)


def pose_as_h100(monkeypatch, device, ptx_version):
    """A queue on `device`, which claims to be an H100 but builds no tensor-core kernel.

    Also returns two lists: the kernels that the driver compiled to PTX, and those that gemmgen
    went on to load.
    """
    context = cl.Context([discovery.handle(device)])
    queue = cl.CommandQueue(context)
    # Intel's runtime ends a context that only a queue still holds.
    monkeypatch.setattr(discovery, "posing_context", context, raising=False)
    compiled, loaded, compile_for_real = [], [], Programs._compile

    def compile_as_nvidia(programs, kernel):
        if "asm volatile" not in kernel.source:
            return compile_for_real(programs, kernel)
        ptx = f".version {ptx_version}\n.target sm_90, texmode_independent\n.reqntid 384, 1, 1\n"
        compiled.append(kernel.name)
        if kernel.rewrite:
            kernel.rewrite(ptx.encode())
        loaded.append(kernel.name)
        raise KernelError(Cause.BUILD, "this device only poses as an H100", kernel.name)

    monkeypatch.setattr(discovery, "record_of", lambda handle: described("H100", H100))
    monkeypatch.setattr(Programs, "_compile", compile_as_nvidia)
    return queue, compiled, loaded
