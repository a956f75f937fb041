"""Three layers of BERT-base in ONNX Runtime: patched, beside stock with full attention."""

import contextlib
import copy
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch

import lfattn
from benchmarks import encoders, telemetry, turns, workers
from benchmarks.race import progress
from benchmarks.workload import Workload
from lfattn.core.table import format_table


@torch.no_grad()
def measure(base: Workload, rounds: int, **settings: Any) -> dict[str, Any]:
    base, length = dataclasses.replace(base, device="cpu", dtype="float32"), 2 * base.length
    telemetry.turn_off()
    settings = {"num_hidden_layers": 3} | settings
    stock = encoders.build("bert", base, max_position_embeddings=length, **settings)
    both = {"patched": lfattn.patch(copy.deepcopy(stock), window=base.window), "stock": stock}
    traced, inputs = encoders.text(base, 40, 30), encoders.text(base, length)
    shapes = {name: {0: "batch", 1: "length"} for name in traced}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        numpy.savez(folder / "inputs.npz", **{name: x.numpy() for name, x in inputs.items()})  # type: ignore[arg-type]
        sessions = {}
        for name, model in both.items():
            progress(f"exporting {name}")
            path = folder / f"{name}.onnx"
            torch.onnx.export(model, (), path, kwargs=traced, dynamic_shapes=shapes, verbose=False)
            session = workers.worker("onnx_session.py", path, torch.get_num_threads())
            sessions[name] = stack.enter_context(session)
            sessions[name]()
        found = torch.from_numpy(numpy.load(folder / "patched.npy"))
        return {
            "length": length,
            "difference": encoders.checked_difference("ONNX", found, both["patched"](**inputs)[0]),
            "seconds": turns.in_turn(sessions, rounds),
            "bytes": {name: ask("bytes") for name, ask in sessions.items()},
        }


def report(results: dict[str, Any]) -> str:
    seconds, peaks = results["seconds"], results["bytes"]
    rows = [[x, turns.time_cell(seconds[x]), f"{peaks[x] / 2**20:,.0f} MiB"] for x in seconds]
    ratios = turns.ratio_cell(seconds["stock"], seconds["patched"])
    rows.append(["ratio", ratios, f"{peaks['stock'] / peaks['patched']:.1f}x"])
    return format_table([[f"{results['length']} tokens", "time", "peak memory"], *rows])
