"""What stands in for a GPU when `make gpu-check` or `make gpu-tune` is rehearsed on the CPU."""

import contextlib

from compile_tests.support.emulator import emulated


@contextlib.contextmanager
def gpu_stand_ins(rehearse):
    if not rehearse:
        yield
        return
    from compile_tests.support.interpreter import interpreted

    with interpreted(), emulated():
        yield
