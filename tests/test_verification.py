"""Kernels with planted faults never pass the third gate."""

import pytest
from helpers import integers

import gemmgen
from gemmgen.codegen import contract
from gemmgen.errors import Cause, KernelError


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        # Right wherever the problem is square.
        ("across = (n + block_n - 1)", "across = (m + block_n - 1)"),
        # Right wherever k fills its last block.
        ("k_left > 0;", "k_left >= BLOCK_K;"),
        # Right inside C, but writes past its rows.
        ("row >= out->m || column >= out->n", "row >= out->m || column > out->n"),
        # Reads C although beta is zero.
        ("value = value * out->alpha;", "value = value * out->alpha + 0 * out->c[0];"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, right, wrong):
    render = contract.render

    def tampered(*arguments, **context):
        source = render(*arguments, **context)
        assert right in source
        return source.replace(right, wrong)

    monkeypatch.setattr(contract, "render", tampered)
    a = integers(32, 32)
    with pytest.raises(KernelError) as raised:
        gemmgen.matmul(a, a, profile="blocked:items_m=2,items_n=2,block_k=8")
    assert raised.value.cause == Cause.WRONG
