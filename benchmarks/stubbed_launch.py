"""Times calls of `triton` on a driver whose launch does nothing. `host` runs it as a script."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # transformers imports it, and the op then takes care to hide from it
import triton
from triton.backends.compiler import GPUTarget

import lfattn
from lfattn.backends import triton as backend

CALLS = 100  # of each case, in each round
LENGTH = 1024


def driver(
    arch: int | str, launch: Callable[..., None], device: Callable[[], Any] = lambda: 0
) -> SimpleNamespace:
    """For a GPU that isn't there. Kernels are compiled for it, and `launch` gets each launch."""
    target = GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32)
    functions = itertools.count(1)
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=device,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: launch,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**20},
            load_binary=lambda *_: (1, next(functions), 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )


def seconds(training: bool, masked: bool, lengths: list[int]) -> float:
    """The median over one call for each length. Equal lengths share their tensors."""
    inputs = {}
    for length in set(lengths):
        # One head, since the CPU's allocator is slow for large blocks and a GPU's is not.
        blanks = [torch.empty(1, length, 1, 64, dtype=torch.bfloat16) for _ in range(4)]
        *qkv, grad = [x.transpose(1, 2) for x in blanks]
        position = torch.arange(length)[None]
        masks: dict[str, Any] = {
            "attention_mask": position >= 0,
            "global_attention_mask": position < 8,
        }
        inputs[length] = [x.requires_grad_(training) for x in qkv], masks if masked else {}, grad
    times = []
    for length in lengths:
        qkv, masks, grad = inputs[length]
        start = time.perf_counter()
        out = lfattn.sliding_window(qkv[0], qkv[1], qkv[2], 512, **masks)
        if training:
            torch.autograd.grad(out, qkv, grad)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    """Answers each line of input, a case, with its seconds."""
    triton.runtime.driver.set_active(driver(90, lambda *_: None))
    backend.check_device = lambda device, dtype: None  # type: ignore[assignment]
    rounds = itertools.count()
    with lfattn.use_backend("triton"):
        for line in sys.stdin:
            training, masked, repeated = json.loads(line)
            # These come round again only after the cache of plans has forgotten them.
            first = LENGTH + 1 + next(rounds) * CALLS % 2000 if not repeated else LENGTH
            lengths = [first] * CALLS if repeated else list(range(first, first + CALLS))
            print(seconds(training, masked, lengths), flush=True)


if __name__ == "__main__":
    main()
