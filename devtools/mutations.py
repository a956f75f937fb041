"""Breaks each kernel and the patcher on purpose, in a copy, and checks that a test then fails.

make mutations [ARGS=part-of-a-name]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from compile_tests.support.tools import copy_of_tree

_OP = "compile_tests/semantics/test_properties.py"
_CONTENT, _DIRECT = "kernels/triton/content_bias.py", "kernels/triton/direct.py"
# For each part: the tests to run, then its faults as (name, file, right code, wrong code).
_HF = "lfattn/hf"  # any file in it
PARTS: dict[str, Any] = {
    "dense": (
        ["compile_tests/semantics/test_specification.py"],
        ("edge off by one", "backends/dense.py", "(j - i <= right * d)", "(j - i < right * d)"),
        ("padding ignored", "backends/dense.py", " & is_key[:, :, None, j]", ""),
    ),
    "chunks": (
        [_OP, "compile_tests/backends/test_chunks.py", "-k", "chunks"],
        ("edge off by one", "backends/common/partition.py", "clamp(-left *", "clamp(1 - left *"),
        (
            "global counted twice",
            "backends/common/partition.py",
            "= ~special.mask if",
            "= special.mask | True if",
        ),
        (
            "padding ignored",
            "backends/common/partition.py",
            "else real ^ special.mask",
            "else ~special.mask",
        ),
        ("a row with no key", "backends/common/fused.py", "lse + inputs[3].amax(4)", "lse + 0"),
    ),
    "tvm cpu": (
        [_OP, "-k", "tvm and not cuda"],
        (
            "edge off by one",
            "kernels/tvm/cpu/schedule.py",
            "panel.dilation + inputs.block - 1",
            "panel.dilation + inputs.block",
        ),
        (
            "global counted twice",
            "kernels/tvm/cpu/schedule.py",
            "is_global, kind == ORDINARY, among_all",
            "is_global, kind == ORDINARY, kind == GLOBAL",
        ),
        (
            "padding ignored",
            "kernels/tvm/cpu/schedule.py",
            "panel.is_global, kind == GLOBAL",
            "panel.is_global, kind != ORDINARY",
        ),
        (
            "splits of a global row not weighted",
            "kernels/tvm/cpu/merge.py",
            "weight.value * self.partial[",
            "self.partial[",
        ),
        (
            "content bias read at padding",
            "kernels/tvm/cpu/content_bias.py",
            "T.Select(valid, by_query + by_key, simd.splat(0.0))",
            "by_query + by_key",
        ),
        (
            "second launch overwrites content gradient",
            "kernels/tvm/cpu/content_bias.py",
            "index, acc, add)",
            "index, acc)",
        ),
    ),
    "tvm cpu's splits": (
        ["compile_tests/kernels/test_tvm_cpu.py", "-k", "thread_count or section"],
        (
            "backward's halo short",
            "kernels/tvm/cpu/schedule.py",
            "inputs.right + inputs.block - 1, ir",
            "T.max(inputs.right + inputs.block - 2, 0), ir",
        ),
    ),
    "triton": (
        [_OP, "-k", "triton"],
        (
            "edge off by one",
            "kernels/triton/mainloop.py",
            "position - left, position + right",
            "position - left, position + right + 1",
        ),
        (
            "global counted twice",
            "kernels/triton/mainloop.py",
            "allowed &= ~_within",
            "_ = ~_within",
        ),
        ("padding ignored", "kernels/triton/mainloop.py", "holes = reals > 0", "holes = reals < 0"),
        (
            "keys' edge off by one",
            "kernels/triton/mainloop.py",
            "0), position + left",
            "0), position + left + 1",
        ),
    ),
    "triton's arithmetic": (
        ["compile_tests/kernels/test_triton.py", "-k", "wrap"],
        (
            "overflow",
            "kernels/triton/mainloop.py",
            "tl.minimum(n.window_left, most)",
            "n.window_left",
        ),
    ),
    "triton's content bias": (
        ["compile_tests/kernels/test_triton_content_bias.py", "-k", "ordered"],
        ("runs run together", _CONTENT, " & (tl.gather(column, earlier, 1) == column)", ""),
        ("any buckets taken for monotonic", _CONTENT, "1 - (rises & falls)", "1"),
        ("global key counted twice", _CONTENT, " & ~is_global(program, rows.position, config)", ""),
        (
            "steps not in order",
            _CONTENT,
            "        tl.debug_barrier()\n    else:",
            "    else:",
        ),
    ),
    "triton's short way": (
        ["compile_tests/kernels/test_triton_launch.py", "-k", "short_way"],
        ("alignment ignored", _DIRECT, "math.gcd(16, *addresses) == 16", "True"),
        ("device ignored", _DIRECT, "return device, all_aligned", "return 0, all_aligned"),
        ("size of storage ignored", _DIRECT, '.backend != "cuda"', '.backend == ""'),
        ("multiples of 16 ignored", _DIRECT, "(x == 1, x % 16 == 0,", "(x == 1,"),
        ("strides ignored", "backends/plans.py", "x.shape, x.stride(),", "x.shape,"),
        ("TF32 ignored", "backends/plans.py", "return backend, precision,", "return backend,"),
    ),
    "tvm cuda": (
        [_OP, "-k", "cuda"],
        (
            "edge off by one",
            "kernels/tvm/cuda/product.py",
            "let(key - row - self.first)",
            "let(key - row - self.first + 1)",
        ),
        ("first key lost", "kernels/tvm/cuda/product.py", "all_of(slot >= 0,", "all_of(slot > 0,"),
        (
            "global counted twice",
            "backends/common/composition.py",
            "inside, cutter.ordinary,",
            "inside, (cutter.ordinary[0], cutter.tokens.keys),",
        ),
    ),
    "replays": (
        ["compile_tests/models/test_setups.py", "-k", "checkpoints_its and True"],
        ("no scope", _HF, "scope.is_replayed = True", "pass"),
        ("no scope for compiled code", _HF, "super().__init__(1)", "super().__init__(0)"),
    ),
    "answers": (
        ["compile_tests/models/test_answers.py", "-k", "repeat_below or libraries"],
        (
            "question too long",
            _HF,
            "index < borders.second",
            "index <= borders.second",
        ),
        ("question's rows reused", _HF, "period * 3 // 4", "0"),
    ),
    "batches": (
        ["compile_tests/models/test_batches.py", "-m", "not sweep"],
        ("never split", _HF, "saved > overhead", "False"),
        ("pooler reads padding", _HF, "= x[0], x[", "= 0, x["),
    ),
    "slices": (
        ["compile_tests/models/test_slices.py"],
        ("hooks ignored", _HF, "also_known) and is_plain(x)", "also_known)"),
        (
            "out of order",
            _HF,
            "place.copy_(stock.run(some))",
            "place.copy_(stock.run(some).flip(1))",
        ),
        (
            "positions counted in each slice",
            _HF,
            'and "position_ids" not in tensors',
            "and False",
        ),
    ),
    "saving": (
        ["compile_tests/models/test_saving.py", "-k", "dropped_or_moved or old_weights"],
        (
            "layers' patterns not saved",
            _HF,
            "in settings.layers.items()}",
            "in ()}",
        ),
        ("old weights left", _HF, "return stale | {", "return {"),
    ),
    "loading": (
        ["compile_tests/models/test_released.py", "-k", "saved_folder"],
        (
            "layers' patterns not loaded",
            _HF,
            "if at < built}",
            "if at > built}",
        ),
        (
            "format 1's rule lost",
            _HF,
            "fields |= _added_by_format_2(target)",
            'fields |= _added_by_format_2(target) | {"global_tokens": "none"}',
        ),
    ),
    "exact": (
        ["compile_tests/exact", "-m", "not sweep"],
        (
            "a strict bound read as loose",
            _HF,
            "(self - other - 1)",
            "(self - other)",
        ),
        (
            "packed documents joined",
            _HF,
            "segment_ids=reading.segment_ids, ",
            "",
        ),
        (
            "a cache's padding read from its start",
            _HF,
            "real[:, start:end]",
            "real[:, : end - start]",
        ),
        (
            "padding left out as a query",
            _HF,
            "segment_ids, key_mask=real",
            "segment_ids, attention_mask=real",
        ),
        (
            "a change to the mask lost",
            _HF,
            "mask.tensor is not None",
            "False",
        ),
        (
            "a causal mask left out for Gemma 4",
            _HF,
            'plain is None and request["allow_is_causal_skip"]',
            "False",
        ),
    ),
    "patcher": (
        ["compile_tests/models/test_patch.py", "-k", "not fullgraph and not compiled"],
        (
            "edge off by one",
            _HF,
            "has_globals else layer.pattern",
            "has_globals else layer.pattern._replace(right=layer.pattern.right + 1)",
        ),
        (
            "padding ignored",
            _HF,
            "masks, bias=table",
            "masks._replace(attention_mask=None), bias=table",
        ),
        (
            "last token not global",
            _HF,
            " | (self.index == self.end)",
            "",
        ),
        (
            "documents joined",
            _HF,
            "masks, bias=table",
            "masks._replace(segment_ids=None), bias=table",
        ),
        (
            "positions off by one",
            _HF,
            "(index - reserved) % whole",
            "(index - reserved + 1) % whole",
        ),
    ),
}


def verdict(copy: Path, tests: list[str], file: str, right: str, wrong: str) -> str:
    """Only a wrong value counts. A mutant that merely crashes would prove nothing."""
    paths = [x for x in (copy / file, *(copy / file).rglob("*.py")) if x.is_file()]
    places = [x for x in paths for _ in range(x.read_text().count(right))]
    if len(places) != 1:
        return f"STALE: {file} has {right!r} {len(places)} times"
    source = places[0].read_text()
    places[0].write_text(source.replace(right, wrong))
    environment = os.environ | {"HYPOTHESIS_PROFILE": "unshrunk", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=line", *tests]
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    places[0].write_text(source)
    failed = re.search(r"^FAILED \S+::(\w+)", done.stdout, re.MULTILINE)
    if failed and re.search(r"AssertionError|: assert ", done.stdout):
        return f"caught by {failed[1]}"
    return "SURVIVED" if done.returncode == 0 else f"CRASHED\n{done.stdout[-1000:]}"


def main(only: str = "") -> None:
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        copy = copy_of_tree(Path(scratch, "copy"))
        for part, (tests, *faults) in PARTS.items():
            for name, *fault in faults:
                if only in f"{part}: {name}":
                    verdicts.append(verdict(copy, tests, *fault))
                    print(f"{part}: {name}: {verdicts[-1]}", flush=True)
    sys.exit(not verdicts or not all(x.startswith("caught") for x in verdicts))


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
