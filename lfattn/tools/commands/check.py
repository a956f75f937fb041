"""Test that each backend gives the right results on this machine."""

import argparse
import dataclasses
import sys

import torch

from lfattn.backends import selection
from lfattn.core.errors import BackendError, BrokenBackendError
from lfattn.core.table import format_table
from lfattn.tools.selftest import TOLERANCE, Case, Sample, errors_against_dense

# Few cases, since on a GPU each compiles three kernels.
_MODEL = Case(700, (128, 128), size=64, value_size=64, ragged=True, global_share=0.01, seed=1)
CASES = {
    "as in a model, bfloat16": dataclasses.replace(_MODEL, dtype=torch.bfloat16),
    "every feature, float32": dataclasses.replace(
        _MODEL,
        window=(70, 30),
        size=24,
        value_size=16,
        group=2,
        dilation=(1, 1, 2, 3),
        padding_share=0.05,
        hidden_share=0.05,
        document_share=0.003,
        global_qkv=True,
        bias_reach=20,
        softcap=5.0,
        dropout_p=0.1,
        through_lse=True,
    ),
}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)"
    )


def run(options: argparse.Namespace) -> None:
    device = _device(options.device)
    rows, failed = [["backend", *CASES]], False
    notes: dict[str, None] = {}
    for backend in selection.NAMES:
        print(f"Checking {backend} on {device}. Its kernels may need building.", file=sys.stderr)
        rows.append([backend])
        for case in CASES.values():
            sample = Sample(case, device)
            try:
                worst = max(errors_against_dense(sample, sample.run(backend)).values())
            except BackendError as error:
                broken = isinstance(error, BrokenBackendError)
                verdict, failed = "BROKEN" if broken else "not available", failed or broken
                notes[str(error)] = None
            else:
                right = worst <= TOLERANCE[case.dtype]
                verdict, failed = (
                    f"{'ok' if right else 'WRONG'}, error {worst:.0e}",
                    failed or not right,
                )
            rows[-1].append(verdict)
    print(format_table(rows), *notes, sep="\n")
    if failed:
        sys.exit("A backend failed. Set LFATTN_BACKEND to one that passed.")


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (AssertionError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"--device {name} can't be used ({reason}). Try --device cpu.") from error
