"""A sharded sequence on gloo processes: the bytes that each rank sends, and its peak memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.launcher import LaunchConfig, elastic_launch
from torch.distributed.tensor import DTensor, Shard

import lfattn
from benchmarks.memory import peak_of
from benchmarks.race import PASSES, Step
from benchmarks.workload import Workload
from lfattn.core.table import format_table

LENGTHS = {4: (4096, 16384, 65536), 8: (8192,)}  # by the number of ranks


def measure(base: Workload, rounds: int) -> list[dict[str, Any]]:
    """On the CPU, whatever `base` says. These are counts, so one round is enough."""
    results = []
    for ranks, lengths in LENGTHS.items():
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="benchmark",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method="forkserver",
        )
        results += elastic_launch(config, _rank)(
            [base.but(device="cpu", length=x) for x in lengths]
        )[0]
    return results


def _rank(workloads: list[Workload]) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    return [count(x) for x in workloads]


def count(workload: Workload) -> dict[str, Any]:
    """All ranks call this. Lists have a figure for each rank; rank 0 also counts one process's."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tensors = _slices(workload, mesh)
    steps = _steps(workload, tensors)
    steps["training"]()  # loads the kernels

    def gather() -> object:
        with torch.no_grad():
            return [x.full_tensor() for x in tensors[1:3]]

    result: dict[str, Any] = {
        "ranks": mesh.size(),
        "length": workload.length,
        "sent": {name: _of_each(_sent(x)) for name, x in (steps | {"all-gather": gather}).items()},
        "peak": {name: _of_each(_peak(step)) for name, step in steps.items()},
    }
    if dist.get_rank() == 0:
        alone = _steps(workload, workload.tensors())
        result["peak of one process"] = {name: peak_of(step, "cpu") for name, step in alone.items()}
    dist.barrier()
    return result


def _slices(workload: Workload, mesh: DeviceMesh) -> list[DTensor]:
    mine = workload.but(length=workload.length // mesh.size()).tensors()
    return [DTensor.from_local(x.detach(), mesh, [Shard(2)]) for x in mine]


def _steps(workload: Workload, tensors: Sequence[Tensor]) -> dict[str, Step]:
    query, key, value, grad_out = (x.requires_grad_() for x in tensors)
    is_global = workload.positions() < workload.globals
    attend = functools.partial(
        lfattn.sliding_window, query, key, value, workload.window, global_attention_mask=is_global
    )
    return {
        "forward": torch.no_grad()(lambda: [attend()]),
        "training": lambda: torch.autograd.grad(attend(), (query, key, value), grad_out.detach()),
    }


def _sent(step: Callable[[], object]) -> int:
    """What the operating system saw this process write, so gloo's headers count too."""
    dist.barrier()
    before = psutil.Process().io_counters().write_chars
    step()
    dist.barrier()
    return int(psutil.Process().io_counters().write_chars - before)


def _peak(step: Step) -> int:
    """The profiler misses that a message is freed if gloo's thread happens to hold it last."""
    return min(peak_of(step, "cpu") for _ in range(4))


def _of_each(mine: int) -> list[int]:
    figures = [0] * dist.get_world_size()
    dist.all_gather_object(figures, mine)
    return figures


def report(results: list[dict[str, Any]]) -> str:
    """Each figure is the largest of any rank."""
    rows = [
        [
            *("ranks", "tokens", "sent: forward", "with backward", "one all-gather"),
            *("memory: forward", "with backward"),
        ]
    ]
    for x in results:
        sent = [f"{max(x['sent'][name]) / 1e6:.2f} MB" for name in (*PASSES, "all-gather")]
        shares = [max(x["peak"][p]) * x["ranks"] / x["peak of one process"][p] for p in PASSES]
        rows.append([str(x["ranks"]), f"{x['length']:,}", *sent, *(f"{s:.2f}x" for s in shares)])
    return format_table(rows)
