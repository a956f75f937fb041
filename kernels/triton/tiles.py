"""Tile sizes, as a plain function of GPU, dtype and head size. Nothing is tuned at run time.

The table's entries for compute capability 9.0 were timed on an H100 (`make gpu-tune`). The rest
were chosen by registers, spills and shared memory (`make compile-matrix`).
"""

from typing import Literal, NamedTuple

Kernel = Literal["forward", "backward_query", "backward_key"]
MAX_HEAD_DIM = 256


class Tiles(NamedTuple):
    tile_m: int  # a program's rows: queries, or keys in `backward_key`
    tile_n: int  # columns in each step of its loop
    num_warps: int
    num_stages: int
    tile_global: int  # global tokens in each step
    max_registers: int | None = None  # a cap for each thread


# By `tiles_for`'s arguments. Left alone, ptxas takes every register and then spills a few. Under a
# cap of 168, three programs fit on an H100's multiprocessor.
_TABLE: dict[tuple[int | str, int, int, bool], dict[Kernel, Tiles]] = {
    (80, 2, 64, True): {
        "forward": Tiles(64, 64, 4, 3, 32),
        "backward_query": Tiles(64, 32, 4, 3, 16, max_registers=248),
        "backward_key": Tiles(64, 16, 4, 3, 16, max_registers=248),
    },
    (90, 2, 64, True): {
        "forward": Tiles(64, 64, 4, 3, 16, max_registers=168),
        "backward_query": Tiles(64, 64, 4, 3, 16, max_registers=168),
        "backward_key": Tiles(64, 32, 4, 3, 16, max_registers=168),
    },
    (90, 2, 64, False): {
        "forward": Tiles(64, 64, 4, 3, 16, max_registers=168),
        "backward_query": Tiles(64, 32, 4, 3, 32, max_registers=168),
        "backward_key": Tiles(64, 32, 4, 1, 32, max_registers=168),
    },
    (90, 2, 128, True): {
        "forward": Tiles(64, 64, 4, 3, 16),
        "backward_query": Tiles(64, 64, 4, 2, 16),
        "backward_key": Tiles(64, 32, 4, 2, 16),
    },
    (90, 2, 256, True): {
        "forward": Tiles(64, 32, 4, 2, 16),
        "backward_query": Tiles(128, 32, 8, 2, 16),
        "backward_key": Tiles(32, 32, 4, 3, 16),
    },
    (90, 4, 64, True): {
        "forward": Tiles(64, 64, 4, 2, 16),
        "backward_query": Tiles(64, 32, 4, 1, 16),
        "backward_key": Tiles(64, 32, 4, 1, 16),
    },
}


def with_content_bias(kernel: Kernel, tiles: Tiles, triton_version: str) -> Tiles:
    """Each score then takes three gathers, whose addresses need registers."""
    widest = 32 if kernel == "forward" else 16
    tiles = tiles._replace(tile_n=min(tiles.tile_n, widest), tile_global=16, max_registers=None)
    if kernel != "backward_key":
        return tiles
    # The keys' two accumulators leave too few. Of the two ways out, each Triton spills in one.
    if triton_version.startswith("3.6."):
        return tiles._replace(tile_m=max(tiles.tile_m // 2, 16))
    return tiles._replace(num_warps=8)


def tiles_for(
    kernel: Kernel, arch: int | str, element_size: int, head_dim: int, is_plain: bool
) -> Tiles:
    """`arch` is a compute capability such as 90, or the name of an AMD GPU. `is_plain` says that
    the scores are only scaled, none is dropped, and a program has one head.

    64 rows waste 12% of the work at window 512, where 128 would waste 25%.
    """
    size = next(x for x in (64, 128, MAX_HEAD_DIM) if x >= head_dim)
    for key in ((arch, element_size, size, is_plain), (arch, element_size, size, True)):
        if key in _TABLE:
            return _TABLE[key][kernel]
    row_bytes = element_size * size
    roomy = arch in (80, 90, 100)  # 163 KiB of shared memory or more; others have 99 or 64
    forward = kernel == "forward"
    if element_size == 4:
        # Each product splits its operands in two, which takes registers and shared memory.
        if row_bytes <= 256:
            return Tiles(64, 32 if forward else 16, 4, 2, 16)
        return Tiles(32 if row_bytes <= 512 else 16, 16, 4, 1, 16)
    if row_bytes <= 128:
        return Tiles(64, 64, 4, 2, 32) if forward else Tiles(64, 32, 4, 2, 16)
    if row_bytes <= 256:
        return Tiles(64, 64 if forward and roomy else 32, 4, 2, 16)
    return Tiles(64 if forward else 32, 32 if roomy else 16, 4, 2 if roomy else 1, 16)
