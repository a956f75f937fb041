"""Peak memory of one step, beyond its inputs. Outputs and gradients count."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

import torch

import lfattn
from benchmarks.race import CANNOT, PASSES, Entry, steps


def peak_memory(field: Sequence[Entry]) -> dict[str, dict[str, int]]:
    """Bytes by pass and name; of several variants, the least."""
    least: dict[str, dict[str, int]] = {which: {} for which in PASSES}
    for name, contender, workload in field:
        with contextlib.suppress(*CANNOT), lfattn.use_backend(contender.backend):
            for which, step in steps(contender, contender.task(workload)).items():
                step()
                used = peak_of(step, workload.device)
                least[which][name] = min(least[which].get(name, used), used)
    return least


def peak_of(step: Callable[[], object], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    # The CPU's allocator keeps no statistics, but it tells the profiler.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [x for x in profile.kineto_results.events() if x.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))
