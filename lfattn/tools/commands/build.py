"""Write the tvm backend's CUDA kernels to a folder, for a machine that has no TVM."""

import argparse
from pathlib import Path

from lfattn.kernels import cache
from lfattn.kernels.tvm.cuda import sources
from lfattn.kernels.tvm.cuda.interface import VARIANTS


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", help="default: the kernel cache")


def run(options: argparse.Namespace) -> None:
    folder = options.folder or cache.folder()
    for variant in VARIANTS:
        text = sources.generate(variant)
        print(cache.save(sources.stem(variant), ".cu", text.encode(), folder).name, flush=True)
    print(f"Wrote {len(VARIANTS)} kernels. To use them, set LFATTN_CACHE_DIR={folder}")
