"""What must be arranged before the OpenCL loader starts, and what to say when it finds nothing."""

import atexit
import os
import platform
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def prepare_environment() -> None:
    _register_intel_runtime()
    _give_pocl_a_folder()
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


def _give_pocl_a_folder() -> None:
    """PoCL compiles in its cache folder, and lists no device if it cannot make that folder."""
    if sys.platform == "win32" or "POCL_CACHE_DIR" in os.environ:
        return
    caches = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", ""), ".cache")
    if not _writable(Path(caches, "pocl", "kcache")):
        with suppress(OSError):  # The other drivers do without.
            os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="gemmgen-pocl-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _writable(folder: Path) -> bool:
    """Whether `folder` takes files, or could be made. Leaves nothing behind."""
    try:
        nearest = next(filter(Path.exists, (folder, *folder.parents)), folder)
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError:
        return False
    return True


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
