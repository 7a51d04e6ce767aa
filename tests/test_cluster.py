"""Dask workers and tuners that share a study: real processes on loopback."""

import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from helpers import integers
from numpy.testing import assert_array_equal

import gemmgen


def test_a_dask_product_on_two_workers():
    da, distributed = pytest.importorskip("dask.array"), pytest.importorskip("distributed")
    a, b, bias = integers(3, 120, 90), integers(90, 100), integers(100)
    x, y = da.from_array(a, chunks=(2, 40, 50)), da.from_array(b, chunks=(30, 50))
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with distributed.Client(**cluster, dashboard_address=None) as client:
        lazy = gemmgen.matmul(x, y, alpha=2, bias=bias, activation="relu")
        assert isinstance(lazy, da.Array)
        assert_array_equal(lazy.compute(), np.maximum(2 * (a @ b) + bias, 0), strict=True)
        assert (
            list(client.run(lambda: "gemmgen.driver.session" in sys.modules).values()) == [True] * 2
        )


def test_dask_vectors_and_16_bit_sums():
    da = pytest.importorskip("dask.array")
    ones = da.ones(6000, dtype="f2", chunks=2049)
    signs = np.where(np.arange(6000) < 3001, 1, -1).astype("f2")
    assert_array_equal(gemmgen.matmul(ones, signs).compute(), np.float16(2), strict=True)
    with pytest.raises(ValueError, match="lazy"):
        gemmgen.matmul(ones, ones, np.empty((), "f2"))


def test_dask_arrays_with_unknown_chunk_sizes():
    da = pytest.importorskip("dask.array")
    data, w = integers(30, 8), integers(8, 5)
    data[10:20, 0] = 0  # The filter leaves this chunk empty.
    x, kept = da.from_array(data, chunks=(10, 8)), data[data[:, 0] > 0]
    r = x[x[:, 0] > 0]
    for lazy, expected in [
        (gemmgen.matmul(r, w), kept @ w),
        (gemmgen.matmul(r, w, bias=w[0], activation="relu"), np.maximum(kept @ w + w[0], 0)),
        (gemmgen.matmul(r.T, r), kept.T @ kept),
        (gemmgen.matmul(r, r.T), kept @ kept.T),
        (gemmgen.matmul(r, w[:, 0]), kept @ w[:, 0]),
        (gemmgen.matmul(r[:, 0], r[:, 1]), kept[:, 0] @ kept[:, 1]),
    ]:
        assert_array_equal(lazy.compute(scheduler="sync"), expected, strict=True)
    with pytest.raises(gemmgen.GemmgenError, match="compute_chunk_sizes"):
        gemmgen.matmul(r.T, kept)
    with pytest.raises(gemmgen.GemmgenError, match="8 columns but b has 5 rows"):
        gemmgen.matmul(r, w.T)


def test_a_device_array_beside_a_dask_array_is_named():
    x, w = pytest.importorskip("dask.array").ones((4, 4), dtype="f4"), integers(4, 4)
    with pytest.raises(gemmgen.GemmgenError, match=r"b is prepared weights.*pass the NumPy array"):
        gemmgen.matmul(x, gemmgen.prepare(w))
    with pytest.raises(gemmgen.GemmgenError, match=r"a is a pyopencl array.*pass a\.get"):
        gemmgen.matmul(gemmgen.to_device(w), x)
    with pytest.raises(gemmgen.GemmgenError, match="bias is a pyopencl array"):
        gemmgen.matmul(x, w, bias=gemmgen.to_device(w[0]))


def test_two_tuners_share_a_study_and_try_no_profile_twice(tmp_path):
    pytest.importorskip("grpc")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = (
        "from optuna.storages import InMemoryStorage, run_grpc_proxy_server as run;"
        f"run(InMemoryStorage(), host='127.0.0.1', port={port})"
    )
    tune = f"-m gemmgen tune --shape 96 --budget 12 --storage grpc://127.0.0.1:{port} --db".split()
    files = [tmp_path / "first.db", tmp_path / "second.db"]
    with subprocess.Popen([sys.executable, "-c", serve], stderr=subprocess.DEVNULL) as server:
        try:
            tuners = [subprocess.Popen([sys.executable, *tune, path]) for path in files]
            assert [tuner.wait() for tuner in tuners] == [0, 0]
        finally:
            server.kill()
    tried = []
    for path in files:
        with closing(sqlite3.connect(path)) as connection:
            own = connection.execute("SELECT profile FROM trials WHERE outcome = 'ok'").fetchall()
        assert own
        tried += own
    assert len(tried) == len(set(tried))


def test_a_storage_that_cannot_be_opened_keeps_its_password_secret(db):
    with pytest.raises(gemmgen.GemmgenError, match="cannot use the storage") as raised:
        gemmgen.tune(shapes=[8], db=db, storage="nosuchdb://user:secret@127.0.0.1/studies")
    assert "secret" not in str(raised.value)
