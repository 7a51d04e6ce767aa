"""A product needs nothing under the home folder."""

import os

from helpers import python

PRODUCT = """
    import numpy as np, gemmgen
    a = np.ones((4, 4), "f4")
    assert (gemmgen.matmul(a, a) == 4).all()
"""


def test_a_home_that_cannot_be_written(tmp_path):
    (file := tmp_path / "file").touch()  # Not even root can make a folder inside a file.
    (temporary := tmp_path / "temporary").mkdir()
    env = {name: x for name, x in os.environ.items() if not name.startswith(("XDG_", "POCL_CACHE"))}
    env |= {"HOME": str(file / "home"), "TMPDIR": str(temporary)}
    assert "Traceback" not in python(PRODUCT, env=env).stderr
    assert not list(temporary.iterdir())


def test_a_corrupt_pytools_cache(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    env.pop("PYOPENCL_NO_CACHE", None)
    python("import pyopencl.invoker", env=env)
    (cache,) = tmp_path.glob("pytools/*.sqlite")
    cache.write_bytes(b"not a database" * 100)
    code = f"""
    import pyopencl
    {PRODUCT}
    assert not pyopencl._PYOPENCL_NO_CACHE  # The user's own binaries are still cached.
    """
    python(code, env=env)
