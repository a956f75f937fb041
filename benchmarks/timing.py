"""A step's time three ways: by the clock, on the GPU, and on the host.

Back to back, a step takes about the larger of the last two, so they say which side to mend.
"""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


class Times(NamedTuple):
    """In seconds."""

    wall: float
    gpu: float | None  # None if the profiler saw no kernel, as where CUPTI is not allowed
    host: float


def wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def gpu_seconds(step: Callable[[], object], device: str, count: int) -> float | None:
    """The sum of a step's kernels and copies, without the gaps. On the CPU, of its ops."""
    activity, kind = {
        "cuda": (ProfilerActivity.CUDA, DeviceType.CUDA),
        "cpu": (ProfilerActivity.CPU, DeviceType.CPU),
    }[device]
    wait_for(device)
    with profile(activities=[activity]) as recording:
        for _ in range(count):
            step()
        wait_for(device)
    microseconds = sum(
        event.time_range.elapsed_us()
        for event in recording.events()
        if event.device_type == kind and event.cpu_parent is None and not event.is_user_annotation
    )
    return float(microseconds) / 1e6 / count or None


def host_seconds(step: Callable[[], object], device: str, count: int) -> float:
    """Until a step returns, starting on an idle GPU. Any wait for the GPU counts."""

    def once() -> float:
        wait_for(device)
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(count))


def apart(step: Callable[[], object], device: str, wall: float) -> Times:
    count = max(min(int(0.05 / wall), 20), 1)
    return Times(wall, gpu_seconds(step, device, count), host_seconds(step, device, count))


def cells(times: dict[str, float | None]) -> list[str]:
    """`Times`, as it is stored, in microseconds."""
    return ["" if (x := times[name]) is None else f"{1e6 * x:,.0f}" for name in Times._fields]
