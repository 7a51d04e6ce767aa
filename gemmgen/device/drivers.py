"""What must be arranged before the OpenCL loader starts, and what to say when it finds nothing."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path


def prepare_environment() -> None:
    _register_intel_runtime()
    # PoCL's timings flip by a factor of two unless its threads are pinned. It pins thread i to
    # core i, which would escape a narrower affinity mask.
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) == os.cpu_count():
        os.environ.setdefault("POCL_AFFINITY", "1")


def _register_intel_runtime() -> None:
    """The wheels of the `cpu` extra do not register themselves with the loader."""
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return
    known = [path for path in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if path]
    for file in files:
        if file.name in ("libintelocl.so", "intelocl64.dll"):
            library = str(Path(file.locate()).resolve())
            if library not in known:
                os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*known, library])


def how_to_get_a_driver() -> str:
    advice = ["No OpenCL device was found. For a GPU, install its vendor's driver."]
    system = platform.system()
    if system == "Darwin":
        advice.append("macOS includes OpenCL; a virtual machine may hide it.")
    elif platform.machine() in ("x86_64", "AMD64"):
        advice.append(
            "For the CPU, install gemmgen with its cpu extra (in a checkout: "
            "pip install '.[cpu]'), which brings Intel's runtime under Intel's licence."
        )
    if system == "Linux":
        advice.append("PoCL runs on any CPU: apt install pocl-opencl-icd, or dnf install pocl.")
    else:
        advice.append("PoCL runs on the CPU: conda install -c conda-forge pocl.")
    return "\n".join(advice)
