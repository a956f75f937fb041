"""Does NVIDIA's compute-sanitizer find the kernels clean?"""

import pytest

from compile_tests.gpu import sanitizer
from compile_tests.support.backends import DEVICE, SUBJECTS


@pytest.mark.parametrize("tool, backend", sanitizer.RUNS)
def test_the_sanitizer_finds_nothing(tool, backend):
    """A rehearsal runs the programs unwatched."""
    program = sanitizer.find() if DEVICE == "cuda" else None
    if DEVICE == "cuda" and not program:
        pytest.skip("compute-sanitizer is not on PATH or in CUDA_HOME.")
    with SUBJECTS[backend].stand_in():  # which skips a backend that this machine lacks
        assert sanitizer.findings(program, tool, backend) == ""
