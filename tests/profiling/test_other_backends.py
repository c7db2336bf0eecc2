from pathlib import Path

import pytest
from support import run_cases_on


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_traces(backend):
    assert " passed" in run_cases_on(backend, Path(__file__).with_name("other_backend_cases.py"))


def test_ops_that_xla_makes_on_jax():
    assert " passed" in run_cases_on("jax", Path(__file__).with_name("test_xla_ops.py"))
