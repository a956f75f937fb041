"""Runs work on torch's own intra-op threads, through its stable C interface.

TVM's thread pool ignores `torch.set_num_threads`, spins against torch's, and hangs after a fork.
"""

import ctypes
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

_Callback = ctypes.CFUNCTYPE(None)  # torch passes it a range, which it has no use for
# Each batch of tasks takes the GIL once, which is where Ctrl-C is noticed.
WORK_PER_BATCH = 2**32  # multiply-adds; under a second's worth
LEAST_WORK_PER_BATCH = 2**23  # below which passing the GIL around would show


@functools.cache
def parallel_for() -> Any:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Callback, ctypes.c_void_p]
    return function


def _batches(tasks: int, threads: int, cost: int) -> Iterator[range]:
    """They shrink towards the end, so that the threads finish together."""
    first, most = 0, -(-tasks // max(cost // WORK_PER_BATCH, 1))
    least = min(tasks * LEAST_WORK_PER_BATCH // max(cost, 1), -(-tasks // threads))
    while first < tasks:
        left = tasks - first
        size = min(max(-(-left // (4 * threads - 3)), least), most, left)
        yield range(first, first + size)
        first += size


def run(tasks: int, threads: int, cost: int, work: Callable[[int, int, int], object]) -> None:
    """Call `work(thread, first, last)` on ranges that cover the tasks. Idle threads take more."""
    # `popleft` is atomic also on free-threaded Python, where an iterator's `next` is not.
    batches = deque([*_batches(tasks, threads, cost), *[None] * threads])  # an end for each thread
    finished: list[int] = []
    errors: list[BaseException] = []

    # ctypes prints what a callback raises, and goes on. A function would raise a pending Ctrl-C as
    # it starts, before its `try`. A generator can wait inside one.
    def drain(thread: int) -> Iterator[None]:
        try:
            yield
            while (batch := batches.popleft()) and not errors:
                work(thread, batch.start, batch.stop)
                finished.append(len(batch))
        except GeneratorExit:  # torch had fewer threads to give
            return
        except BaseException as error:
            errors.append(error)
        yield

    waiting = deque(drain(thread) for thread in range(threads))
    for each in waiting:
        next(each)
    resume_one = map(next, iter(waiting.popleft, None)).__next__
    if threads == 1:
        resume_one()
    else:
        parallel_for()(0, threads, 1, _Callback(resume_one), None)
    if errors:
        raise errors[0]
    if sum(finished) != tasks:
        raise RuntimeError("lfattn's CPU kernel was interrupted before it finished.")
