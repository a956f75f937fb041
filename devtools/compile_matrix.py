"""`make compile-matrix`: the Triton kernels' registers, spills and loads, for every target."""

import argparse
import itertools
import sys
from collections.abc import Iterator

import torch

from compile_tests.support.compiler import FEATURES, SHARED_MEMORY, Report, reports, variant
from lfattn.core.table import format_table

# Real models' variants in bfloat16, as (features, head size). Their loops must be at their best.
REAL = [("model", size) for size in (32, 64, 72, 80)] + [("padded", 64), ("training", 64)]
REAL += [("decoder", size) for size in (64, 128, 256)]


def faults(arch: int | str, found: Report, is_real: bool) -> Iterator[str]:
    if found.shared > SHARED_MEMORY[arch]:
        yield "needs more shared memory than its GPU has"
    if is_real and found.narrow_loads:
        yield "loads two bytes at a time"
    if is_real and any(found.reloads):
        yield "spills within a loop"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "archs",
        nargs="*",
        type=lambda x: int(x) if x.isdigit() else x,
        default=list(SHARED_MEMORY),
        help="default: %(default)s",
    )
    archs = parser.parse_args().archs
    real = [(name, torch.bfloat16, size) for name, size in REAL]
    variants = [(name, torch.bfloat16, 64) for name in FEATURES if name != "everything"]
    variants += [*real, ("model", torch.float16, 64)]
    variants += itertools.product(
        ["model", "everything"], [torch.bfloat16, torch.float32], [64, 128, 256]
    )
    rows, wrong = [["GPU", "features", "dtype", "size", "kernel", *Report._fields]], []
    for arch, chosen in itertools.product(archs, dict.fromkeys(variants)):
        print("compiling {}, {}, size {} for {}".format(*chosen, arch), file=sys.stderr)
        for name, found in reports(arch, variant(*chosen)).items():
            rows.append([str(x) for x in (arch, *chosen, name, *found)])
            wrong += [
                f"{', '.join(rows[-1][:5])}: {x}" for x in faults(arch, found, chosen in real)
            ]
    print(format_table(rows))
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main()
