"""Runs a function on gloo processes, with torchrun's launcher and its variables."""

import importlib
import os
import subprocess
import sys

import torch.distributed as dist
from torch.distributed.launcher import LaunchConfig, elastic_launch

from compile_tests.support.tools import ROOT


def on_ranks(count, function, *arguments):
    """`function(*arguments)` must stand at the top of a module, and takes strings.

    `count` may be a tuple, for one group after another. If the module has a `before_fork`, that
    runs once, and all ranks share what it loads.
    """
    counts = count if isinstance(count, tuple) else (count,)
    module = os.path.relpath(function.__code__.co_filename, ROOT)[:-3].replace(os.sep, ".")
    command = [
        sys.executable,
        "-m",
        __name__,
        ",".join(map(str, counts)),
        module,
        function.__name__,
    ]
    done = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=ROOT,
        env={"OMP_NUM_THREADS": "1", **os.environ},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("rank finished") == sum(counts)


def own_part(whole, mesh, placements):
    """A DTensor of what every rank holds whole. Its gradient flows back to all of `whole`."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, mesh, run_check=False).redistribute(placements=placements)


def _rank(function, *arguments):
    dist.init_process_group("gloo")
    function(*arguments)
    dist.barrier()
    print("rank finished", flush=True)


def _launch(counts, module_name, name, *arguments):
    # Forked ranks share this process's imports, which take longer than most tests. They also skip
    # Python's shutdown, during which gloo's threads can abort a process.
    importlib.import_module("torch._dynamo")  # any DTensor imports it
    module = importlib.import_module(module_name)
    if hasattr(module, "before_fork"):
        module.before_fork()
    # The ranks' store goes to rank 0. Here, its thread could hold libc's resolver lock at a fork.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    for count in counts.split(","):
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=int(count),
            run_id="test",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method="fork",
        )
        elastic_launch(config, _rank)(getattr(module, name), *arguments)


if __name__ == "__main__":
    _launch(*sys.argv[1:])
