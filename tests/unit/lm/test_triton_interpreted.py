"""The GPU's decoding kernels in Triton's interpreter. tests/gpu/test_triton.py compiles them."""

from concurrent.futures import ProcessPoolExecutor

import pytest

from support.jobs import forking
from support.lm.triton_kernels import CASES, INTERPRETER, interpreted_error


@pytest.mark.skipif(not INTERPRETER.is_dir(), reason="`make test` installs Triton")
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_give_the_models_own_log_probabilities(case):
    with ProcessPoolExecutor(1, forking()) as pool:
        assert pool.submit(interpreted_error, case).result() < 2e-5
