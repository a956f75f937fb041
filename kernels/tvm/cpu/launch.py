"""Hands tensors to a CPU kernel, and divides its work among threads."""

import math
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from lfattn.core.call import Call
from lfattn.kernels.tvm.cpu import library, threads
from lfattn.kernels.tvm.cpu.interface import FORWARD_PANEL, Inputs

# Multiply-adds below which waking a thread costs more than it saves.
WORK_PER_THREAD = 2**21


def empty(dimensions: int, dtype: torch.dtype = torch.float32) -> Any:
    """What stands for an absent tensor."""
    return tvm_ffi.from_dlpack(torch.empty((0,) * dimensions, dtype=dtype, device="cpu"))


_NO_SCRATCH = empty(1)


def split_length(call: Call, heads: int, backward: bool, max_splits: int) -> int:
    """Tokens in a task, for `heads` heads in the whole batch."""
    (batch, query_heads, length, head_dim), pattern = call.qkv.query.shape, call.pattern
    num_threads, keys = torch.get_num_threads(), pattern.left + pattern.right + pattern.block
    # The backward repeats some work at each cut between splits, so it has fewer, and wider ones.
    wanted = 1 if num_threads == 1 else -(-(2 if backward else 4) * num_threads // heads)
    if not backward:
        # Down to a panel, shorter tasks cost nothing, and the last keeps no thread waiting long.
        wanted = max(wanted, min(-(-length // FORWARD_PANEL), -(-32 * num_threads // heads)))
    # A task can't be interrupted, so long ones are cut.
    batches = batch * query_heads * length * keys * head_dim // (heads * threads.WORK_PER_BATCH)
    batches = min(batches, length // (8 * keys)) if backward else batches
    wanted = min(max(wanted, batches), max_splits)
    # Tasks of equal cost finish together if their number is a multiple of the threads'.
    even = num_threads // math.gcd(num_threads, heads)
    if even <= 2 * wanted and even <= max_splits:
        wanted = -(-wanted // even) * even
    # Whole tiles in each residue, and enough of them to be worth packing their keys.
    unit = library.register_tile(call.qkv.query.dtype).tile_m * max(pattern.dilation)
    return min(max(-(-length // (wanted * unit)), 4) * unit, length)


def batch_splits(inputs: Inputs) -> int:
    """How many splits the whole batch has."""
    batch, _, length, _ = inputs.query.shape
    return int(batch * -(-length // inputs.split_length))


def run(kernel: library.Kernel, inputs: Inputs, outputs: tuple[Any, ...], heads: int) -> None:
    batch, query_heads, length, head_dim = inputs.query.shape
    global_count = inputs.global_positions.shape[1]
    keys = min(inputs.left + inputs.right + inputs.block + 2 * global_count + 64, length)
    work = batch * query_heads * length * keys * head_dim
    run_tasks(kernel, (*inputs, *outputs), heads * batch_splits(inputs), work)


def run_tasks(kernel: library.Kernel, given: tuple[Any, ...], tasks: int, work: int) -> None:
    """`work` is roughly the number of multiply-adds."""
    num_threads = max(min(torch.get_num_threads(), tasks, work // WORK_PER_THREAD), 1)
    arguments = [_passable(x) if isinstance(x, Tensor) else x for x in given]
    floats = kernel(*arguments, _NO_SCRATCH, 0, 0)
    scratch = [torch.empty(floats, dtype=torch.float32, device="cpu") for _ in range(num_threads)]
    threads.run(
        tasks,
        num_threads,
        work,
        lambda thread, first, last: kernel(*arguments, scratch[thread], first, last),
    )


def _passable(x: Tensor) -> Tensor:
    return x.view(torch.int16) if x.element_size() == 2 else x
