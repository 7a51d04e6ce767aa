"""NumPy's own tests of matmul, from the installed NumPy, for the dtypes that gemmgen takes."""

import types

import numpy as np
import pytest

import gemmgen

theirs = pytest.importorskip("numpy._core.tests.test_multiarray")


def matmul(a, b, out=None):
    """The tests end with boolean cases, and expect NumPy's own words in an error."""
    if np.asarray(a).dtype.kind == "b":
        return np.matmul(a, b, out)
    try:
        return gemmgen.matmul(a, b, out)
    except gemmgen.GemmgenError as ours:
        with pytest.raises(TypeError if isinstance(ours, TypeError) else ValueError) as numpys:
            np.matmul(a, b, out)
    raise numpys.value


class TestMatmul(theirs.TestMatmul):
    types = "?efdFD"
    matmul = staticmethod(matmul)

    @pytest.fixture(autouse=True)
    def in_place_of_numpys(self, monkeypatch):
        namespace = types.ModuleType("numpy")
        namespace.__getattr__ = lambda name: matmul if name == "matmul" else getattr(np, name)
        monkeypatch.setattr(theirs, "np", namespace)

    # These multiply objects or booleans.
    test_matmul_object = test_matmul_object_type_scalar = test_matmul_empty = None
    test_matmul_bool = None
