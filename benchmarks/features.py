"""No cliffs: what each feature costs, and other shapes beside the best plain PyTorch."""

import dataclasses
from typing import Any

from benchmarks.contenders import BLOCKED_SDPA, PLAIN_SDPA, ours
from benchmarks.race import PASSES, Entry, entries, progress, race
from benchmarks.workload import Workload
from lfattn.core.table import format_table


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    length = base.length
    features = {
        "plain": base,
        "no globals": base.but(globals=0),
        "64 globals": base.but(globals=64),
        "dilation 4": base.but(dilation=4),
        "dropout": base.but(dropout_p=0.1),
        "bias": base.but(bias=True),
        "bfloat16": base.but(dtype="bfloat16"),
        "half padding": base.but(padding=length // 2),
        "packed, 512 each": base.but(document=512),
        "one head, as many tokens": base.but(heads=1, length=length * base.heads),
    }
    shapes = {
        "window 32": base.but(window=32),
        "blocks of 256": base.but(window=512, block=256),
        "head size 32": base.but(size=32),
        "head size 128": base.but(size=128),
        "bfloat16": base.but(dtype="bfloat16"),
        "float16": base.but(dtype="float16"),
    }
    # Where `fast_paths.py` should change from SDPA to the kernel.
    for n in (length // 32, length // 16, length // 8, length // 4, length // 2):
        shapes[f"full attention, {n} tokens"] = base.but(length=n, window=2 * n, globals=0)
    field = [Entry(name, ours("auto"), workload) for name, workload in features.items()]
    results: dict[str, Any] = {
        "workload": dataclasses.asdict(base),
        "features": race(field, rounds),
        "content": _content_bias(base, rounds),
        "shapes": {},
    }
    results["added_flops"] = features["64 globals"].flops / base.flops
    for name, workload in shapes.items():
        progress(name)
        peers = [PLAIN_SDPA] if workload.length <= workload.window // 2 else BLOCKED_SDPA
        results["shapes"][name] = race(entries(workload, [ours("auto"), *peers]), rounds)
    return results


def _content_bias(base: Workload, rounds: int) -> dict[str, Any]:
    """Beside the plain case alone, so that steps follow each other as in a training loop.

    Its gradients are large, and a virtual machine may take back memory that was idle for a while.
    """
    results = {}
    for dtype in dict.fromkeys((base.dtype, "bfloat16")):
        plain = base.but(dtype=dtype)
        pair = {"plain": plain, "content": plain.but(content_bias=True)}
        results[dtype] = race([Entry(name, ours("auto"), x) for name, x in pair.items()], rounds)
    return results


def report(results: dict[str, Any]) -> str:
    seconds = results["features"]
    costs = [["time against the plain case", "forward", "forward + backward"]]
    for name in list(seconds["forward"])[1:]:
        costs.append([name, *(f"{seconds[x][name] / seconds[x]['plain']:.2f}x" for x in PASSES)])
    for dtype, pair in results["content"].items():
        ratios = (f"{pair[x]['content'] / pair[x]['plain']:.2f}x" for x in PASSES)
        costs.append([f"ContentBias, {dtype}", *ratios])
    shapes = [["", "peer", "forward", "peer's ratio", "forward + backward", "peer's ratio"]]
    for name, seconds in results["shapes"].items():
        lead, peer = seconds["forward"]
        shapes.append([name, peer])
        for times in seconds.values():
            ratio = times[peer] / times[lead]
            shapes[-1] += [
                f"{1e3 * times[lead]:.3g} ms",
                f"{ratio:.2f}x" + " (it wins)" * (ratio < 1),
            ]
    added = f"64 globals have {results['added_flops']:.2f}x the FLOPs of the plain case."
    return f"{format_table(costs)}\n\n{added}\n\n{format_table(shapes)}"
