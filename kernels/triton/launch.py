"""The host's side of a launch: what to compile, the arguments that all kernels share, the grid."""

import functools
from typing import Any

import torch
from torch import Tensor

from lfattn.band import tile_count
from lfattn.call import QKV, Call
from lfattn.kernels.triton.arguments import Config, Problem, Sizes, View, Views, disguised
from lfattn.kernels.triton.tables import build_tables
from lfattn.kernels.triton.tiles import Kernel, Tiles, tiles_for
from lfattn.layout import readable

KEYS_PER_SPLIT = 512  # so that a split takes about as long as a tile of the band
MAX_SPLITS = 128

_config = functools.cache(Config)


@functools.cache
def architecture(device: torch.device) -> int | str:
    if device.type != "cuda":
        return 90  # the interpreter runs the tiles of an H100
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return int(10 * properties.major + properties.minor)


def view(x: Tensor) -> View:
    x = readable(x)
    return View(x, *x.stride()[:3])


def views(qkv: QKV) -> Views:
    return Views(*map(view, qkv))


class Launcher:
    """Builds the token tables once, for the kernels of one forward or backward."""

    def __init__(self, call: Call) -> None:
        self.call = call
        query = call.qkv.query
        self.batch, self.heads, self.seqlen, self.head_dim = query.shape
        self.head_dim_v = call.qkv.value.shape[3]
        self.arch = architecture(query.device)
        self.has_globals = call.masks.global_attention_mask is not None
        self.has_global_qkv = self.has_globals and call.global_qkv is not None
        wanted = min(-(-self.seqlen // KEYS_PER_SPLIT), MAX_SPLITS)
        self.max_splits = wanted if self.has_globals else 0
        self._tables = build_tables(call.masks, self.heads * self.max_splits)
        self._qkv = views(call.qkv)
        self._global_qkv = (
            views(call.global_qkv) if call.global_qkv and self.has_global_qkv else None
        )
        self._bias = None if call.bias is None else call.bias.resolve_neg().contiguous()

    def tiles(self, kernel: Kernel) -> Tiles:
        element_size = self.call.qkv.query.element_size()
        return tiles_for(kernel, self.arch, element_size, max(self.head_dim, self.head_dim_v))

    def partials(self, chosen: Tiles, heads: int, head_dim: int | None) -> Tensor | None:
        """A slot for each program of `split`: rows of this size, or for None one number each."""
        if not self.has_globals:
            return None
        slots = self.batch * heads * self.max_splits
        dim = 1 if head_dim is None else _padded(head_dim)
        return self.call.qkv.query.new_empty(slots, chosen.tile_m, dim, dtype=torch.float32)

    def run(self, kernel: Any, chosen: Tiles, heads: int, *arguments: Any) -> None:
        """A head's splits come just before its band, so both find its keys in the L2 cache."""
        call, pattern, dropout = self.call, self.call.pattern, self.call.dropout
        band = max(tile_count(self.seqlen, d, chosen.tile_m) for d in set(pattern.dilation))
        threshold = dropout.threshold % 2**32 if dropout else 0
        sizes = (
            self.seqlen,
            self.heads,
            self.heads // call.qkv.key.shape[1],
            pattern.left,
            pattern.right,
            pattern.block,
            0 if self._bias is None else self._bias.shape[1] // 2,
            band,
            self.max_splits,
            *divmod(threshold, 2**16),
            *((dropout.first_example, dropout.first_head) if dropout else (0, 0)),
        )
        problem = Problem(
            self._qkv,
            self._global_qkv,
            Sizes._make(map(disguised, sizes)),
            tuple(map(disguised, pattern.dilation)),
            self._tables,
            self._bias,
            dropout.seed if dropout else None,
            float(call.score_scale),
            float(call.softcap or 0),
            dropout.gain if dropout else 1.0,
        )
        kernel[(self.batch * heads * (self.max_splits + band),)](
            problem,
            *arguments,
            self._config(chosen),
            num_warps=chosen.num_warps,
            num_stages=chosen.num_stages,
            enable_fp_fusion=True,
            **({"maxnreg": chosen.max_registers} if chosen.max_registers else {}),
        )

    def _config(self, chosen: Tiles) -> Config:
        call = self.call
        return _config(
            self.head_dim,
            self.head_dim_v,
            _padded(self.head_dim),
            _padded(self.head_dim_v),
            chosen.tile_m,
            chosen.tile_n,
            chosen.tile_global,
            self._precision(),
            call.pattern.causal,
            max(call.pattern.dilation) > 1,
            call.pattern.block > 1,
            self._tables is not None,  # one variant serves with and without an attention mask
            self.has_globals,
            self.has_global_qkv,
            call.masks.segment_ids is not None,
            call.bias is not None,
            call.softcap is not None,
            call.dropout is not None,
            call.bias is None and call.softcap is None and call.score_scale > 1e-30,
        )

    def _precision(self) -> str:
        if self.call.qkv.query.dtype != torch.float32:
            return "ieee"
        allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if isinstance(self.arch, str):
            return "tf32" if allowed and self.arch == "gfx942" else "ieee"
        # Three TF32 products are about as exact as float32, and still use the tensor cores.
        return "tf32" if allowed else "tf32x3"


def _padded(head_dim: int) -> int:
    return max(1 << (head_dim - 1).bit_length(), 16)
