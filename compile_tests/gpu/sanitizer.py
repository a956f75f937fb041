"""Short runs of the GPU backends under NVIDIA's compute-sanitizer.

Run as a module, this is the program that it watches: `python -m compile_tests.gpu.sanitizer tvm`.
"""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from compile_tests.support.backends import DEVICE, SUBJECTS
from compile_tests.support.tools import ROOT
from lfattn.tools.selftest import Case, Sample, compare

# Each is a tool and a backend. Only the TVM kernels have barriers that were placed by hand.
RUNS = (("memcheck", "triton"), ("memcheck", "tvm"), ("racecheck", "tvm"), ("synccheck", "tvm"))

# No size is a multiple of a tile, so every edge is masked.
_CASE = Case(
    length=333 if DEVICE == "cuda" else 45,
    window=(70, 20),
    key_heads=1,
    group=2,
    size=40,
    value_size=24,
    dtype=torch.float16,
    dilation=(1, 3),
    padding_share=0.1,
    hidden_share=0.1,
    global_share=0.05,
    document_share=0.01,
    bias_reach=6,
)
CASES = (_CASE, dataclasses.replace(_CASE, dtype=torch.bfloat16, content_columns=5))


def find():
    toolkits = (os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    folders = [os.environ.get("PATH", ""), *(str(Path(x, "bin")) for x in toolkits if x)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def findings(sanitizer, tool, backend):
    """What a run printed, unless it was clean. With no `sanitizer`, the program runs unwatched."""
    # In torch's pool, an access past a tensor's end would land in valid memory.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # Libraries probe the driver with calls that are meant to fail.
    options = ["--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "5"]
    watcher = [sanitizer, "--tool", tool, *options] if sanitizer else []
    command = [*watcher, sys.executable, "-m", __name__, backend]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return f"Exit status {run.returncode}\n{run.stdout}{run.stderr}" if run.returncode else ""


def main(backend):
    for case in CASES:
        sample = Sample(case, DEVICE)
        with SUBJECTS[backend].stand_in():
            found = sample.run(backend)
        compare(sample, found)


if __name__ == "__main__":
    main(*sys.argv[1:])
