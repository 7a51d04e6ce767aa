"""Set up a virtual environment in the checkout, then run the demo or the tests.

python scripts/run.py demo
python scripts/run.py tests [PYTEST OPTIONS]
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

DEMO = """
import numpy as np, gemmgen
a, b = np.random.default_rng().standard_normal((2, 1024, 1024), np.float32)
plan = gemmgen.plan(a, b)
error = np.abs(plan(a, b) - a.astype(float) @ b).max()
print(f"Multiplied 1024x1024 matrices, {error:.1e} from float64 at worst, with")
print(f"  {plan.profile}\\n  from {plan.database or plan.origin}")
"""


def python(*arguments: str) -> None:
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(status)


def install(extra: str = "") -> None:
    stamp = ENVIRONMENT / f"installed-{extra or 'base'}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        target = f".[{extra}]" if extra else "."
        print(f"Installing {target} into {ENVIRONMENT}", file=sys.stderr)
        python("-m", "pip", "install", "--quiet", "--editable", target)
        stamp.write_text(wanted)


def has_device() -> bool:
    probe = "import sys, gemmgen; sys.exit(not gemmgen.devices())"
    return subprocess.call([PYTHON, "-c", probe], cwd=ROOT) == 0


def main(task: str = "", *options: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("gemmgen needs Python 3.11 or later")
    if task not in ("demo", "tests"):
        sys.exit(__doc__)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    install("test" if task == "tests" else "")
    if not has_device():
        notice = "No OpenCL driver: adding Intel's CPU runtime (about 850 MB, Intel's licence)."
        print(notice, file=sys.stderr)
        install("cpu")
    if task == "tests":
        python("-m", "pytest", "--numprocesses=2", *options)
    else:
        python("-m", "gemmgen", "tune", *options)
        python("-c", DEMO)


if __name__ == "__main__":
    main(*sys.argv[1:])
