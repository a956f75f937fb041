"""What the kernels and their launcher agree on: the build's variant and the arguments."""

from typing import Any, NamedTuple

# The kinds of token, of which padding is none. A hidden one is an ordinary query, but no key.
ORDINARY, GLOBAL, HIDDEN = 1, 2, 4
BAND_TILE = 96  # the banded product's tile_m and tile_n
# Rows in a panel. What is packed for them stays in L2 while the keys pass by.
FORWARD_PANEL, BACKWARD_PANEL = 768, 384
NARROW_ROWS = 8  # of a register tile that is one vector wide; no register tile has more


class RegisterTile(NamedTuple):
    """The microkernel's accumulators: `rows` by `vectors` registers of `lanes` floats."""

    lanes: int
    vectors: int
    rows: int

    @property
    def tile_m(self) -> int:
        """Queries in a tile: one for each lane of each vector."""
        return self.lanes * self.vectors


class Variant(NamedTuple):
    """All that is fixed when a kernel is built. Sizes and other features are run-time values."""

    name: str  # "forward", "backward", "merge", or a mode of the banded product
    dtype: str
    register_tile: RegisterTile
    content_dtype: str | None = None  # that of a `ContentBias`, if the kernel takes one
    bfloat16_dot: bool = False  # whether the products use AVX-512's `vdpbf16ps`

    def check(self) -> None:
        """The generator counts on all of this, and would else emit a kernel that is wrong."""
        tile = self.register_tile
        sizes = BAND_TILE, FORWARD_PANEL, BACKWARD_PANEL
        for holds, need in (
            (tile.lanes in (4, 8, 16), "4, 8 or 16 lanes"),
            (tile.vectors >= 2, "at least two vectors"),
            (tile.rows > 0 and NARROW_ROWS % tile.rows == 0, f"rows that divide {NARROW_ROWS}"),
            (all(x % max(tile.tile_m, 1) == 0 for x in sizes), f"a tile_m that divides {sizes}"),
            (not (self.bfloat16_dot and tile.vectors % 2), "an even number of vectors, for pairs"),
        ):
            if not holds:
                raise ValueError(f"The kernels can't be built on {tile}. They need {need}.")


class Inputs(NamedTuple):
    """The arguments that both directions start with: tensors here, TVM buffers in a kernel.

    Half-precision tensors travel as int16.
    """

    query: Any  # (B, H, N, D)
    key: Any  # (B, Hkv, N, D)
    value: Any  # (B, Hkv, N, Dv)
    dilation: Any  # (H,)
    token_kind: Any  # (B, N) uint8; this and the next five are empty when unused
    document_first: Any  # (B, N)
    document_last: Any  # (B, N)
    global_rank: Any  # (B, N)
    global_positions: Any  # (B, G)
    bias: Any  # (H, 2R + 1) float32
    left: Any
    right: Any
    causal: Any
    block: Any
    scale: Any
    softcap: Any  # 0 for none
    has_dropout: Any
    seed: Any
    first_example: Any
    first_head: Any
    first_token: Any
    dropout_threshold: Any
    dropout_scale: Any
    row_kinds: Any  # the kinds of row to compute: ORDINARY, GLOBAL, or both ORed together
    split_length: Any  # tokens in a split; the last of a head may have fewer


class ContentInputs(NamedTuple):
    """After a kernel's own arguments, if its variant has a `content_dtype`."""

    by_query: Any  # (B, H, N, C)
    by_key: Any  # (B, H, N, C)
    buckets: Any  # (2R + 1,) int64


class ContentGradients(NamedTuple):
    """After `ContentInputs`, in the backward."""

    grad_by_query: Any  # (B, H, N, C), written for ordinary rows and blanked for the others
    grad_by_key: Any  # (B, H, N, C)
    partial_by_query: Any  # (B * splits, H, G, C) float32, added to for global rows
    partial_by_key: Any  # the same, added to for ordinary rows
