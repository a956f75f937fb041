"""Tile sizes, as a plain function of GPU, dtype and head size. Nothing is tuned at run time.

The table for compute capability 9.0 was timed on an H100. The rest were chosen by registers, spills
and shared memory (`make compile-matrix`).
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


# Half precision and a head size of at most 64. Left alone, ptxas takes every register and then
# spills a few. Under 168, three programs fit on an H100's multiprocessor.
_MOST_USED: dict[int | str | None, dict[Kernel, Tiles]] = {
    90: {
        "forward": Tiles(64, 64, 4, 3, 16, max_registers=168),
        "backward_query": Tiles(64, 64, 4, 3, 16, max_registers=168),
        "backward_key": Tiles(64, 32, 4, 3, 16, max_registers=168),
    },
    80: {
        "forward": Tiles(64, 64, 4, 3, 32),
        "backward_query": Tiles(64, 32, 4, 3, 16, max_registers=248),
        "backward_key": Tiles(64, 16, 4, 3, 16, max_registers=248),
    },
    None: {
        "forward": Tiles(64, 64, 4, 2, 32),
        "backward_query": Tiles(64, 32, 4, 2, 16),
        "backward_key": Tiles(64, 32, 4, 2, 16),
    },
}
# Dropout, a bias, a softcap or a loop over grouped heads takes more registers than those leave.
_ROOMIER: dict[tuple[int | str, Kernel], Tiles] = {
    (90, "backward_query"): Tiles(64, 32, 4, 3, 32, max_registers=168),
    (90, "backward_key"): Tiles(64, 32, 4, 3, 32),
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
    kernel: Kernel, arch: int | str, element_size: int, head_dim: int, is_plain: bool = True
) -> Tiles:
    """`arch` is a compute capability such as 90, or the name of an AMD GPU. `is_plain` says that
    the scores are only scaled, none is dropped, and a program has one head.

    64 rows waste 12% of the work at window 512, where 128 would waste 25%.
    """
    row_bytes = element_size * max(head_dim, 64)
    roomy = arch in (80, 90, 100)  # 163 KiB of shared memory or more; others have 99 or 64
    forward = kernel == "forward"
    if element_size == 4:
        # Each product splits its operands in two, which takes registers and shared memory.
        if row_bytes <= 256:
            return Tiles(64, 32 if forward else 16, 4, 2, 16)
        return Tiles(32 if row_bytes <= 512 else 16, 16, 4, 1, 16)
    if row_bytes <= 128:
        tiles = _MOST_USED.get(arch, _MOST_USED[None])[kernel]
        return tiles if is_plain else _ROOMIER.get((arch, kernel), tiles)
    if row_bytes <= 256:
        return Tiles(64, 64 if forward and roomy else 32, 4, 2, 16)
    is_wide = roomy and (arch, kernel) != (90, "backward_key")  # which would spill in its loop
    return Tiles(64 if forward else 32, 32 if is_wide else 16, 4, 2 if roomy else 1, 16)
