"""The attention kernels' launches: what to compile, the constant arguments, and the grid."""

import functools
from typing import Any

import torch
import triton

from lfattn.core.band import tile_count
from lfattn.core.call import Call
from lfattn.kernels.triton.arguments import (
    STRIDED,
    Config,
    Problem,
    Sizes,
    Strides,
    Tensors,
    disguised,
)
from lfattn.kernels.triton.backward_key import key_kernel
from lfattn.kernels.triton.backward_query import query_kernel
from lfattn.kernels.triton.direct import Launch
from lfattn.kernels.triton.forward import forward_kernel
from lfattn.kernels.triton.plan import Planner
from lfattn.kernels.triton.tiles import Kernel, Tiles, tiles_for, with_content_bias

KEYS_PER_SPLIT = 512  # so that a split takes about as long as a tile of the band
MAX_SPLITS = 128

KERNELS: dict[Kernel, Any] = {
    "forward": forward_kernel,
    "backward_query": query_kernel,
    "backward_key": key_kernel,
}


@functools.cache
def architecture(device: torch.device) -> int | str:
    if device.type != "cuda":
        return 90  # the interpreter runs the tiles of an H100
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return int(10 * properties.major + properties.minor)


def max_splits(call: Call) -> int:
    if call.masks.global_attention_mask is None:
        return 0
    return min(-(-call.qkv.query.shape[2] // KEYS_PER_SPLIT), MAX_SPLITS)


def add_launches(planner: Planner, call: Call, kernels: dict[Kernel, int]) -> None:
    """`kernels` gives each one's `heads_per_program`. The planner has all tensors but partials."""
    query, pattern, dropout = call.qkv.query, call.pattern, call.dropout
    batch, num_heads, seqlen, head_dim = query.shape
    head_dim_v, splits = call.qkv.value.shape[3], max_splits(call)
    arch = architecture(query.device)
    found = map(planner.strides.get, STRIDED)
    strides = Tensors(*[x and Strides.of(x) for x in found])
    features, sizes = _features(call, arch), Sizes._make(map(disguised, _sizes(call, splits)))
    features["has_long_heads"] = any(x and (seqlen - 1) * x.token >= 2**31 for x in strides)
    dilation = tuple(map(disguised, pattern.dilation))
    scales = float(call.score_scale), float(call.softcap or 0), dropout.gain if dropout else 1.0

    is_plain = features["scale_in_exp"] and dropout is None
    partial_rows, partials = 0, 0
    for kernel, heads_per_program in kernels.items():
        is_lean = is_plain and heads_per_program == 1
        tiles = tiles_for(kernel, arch, query.element_size(), max(head_dim, head_dim_v), is_lean)
        if call.content is not None:
            tiles = with_content_bias(kernel, tiles, triton.__version__)
        config, options = _compiled_for(kernel, tiles, **features)
        num_tiles = max([tile_count(seqlen, d, tiles.tile_m) for d in set(pattern.dilation)])
        problem = Problem(
            strides,
            sizes._replace(num_tiles=disguised(num_tiles)),
            dilation,
            heads_per_program,
            *scales,
        )
        batch_heads = batch * num_heads // heads_per_program
        programs = batch_heads * (splits + num_tiles)
        launch = Launch(KERNELS[kernel], programs, Tensors, (problem, config), options)
        planner.launches.append(launch)
        rows = batch_heads * splits * tiles.tile_m
        partial_rows, partials = max(partial_rows, rows), max(partials, rows * config.partial_dim)
    if splits:
        planner.scratch("partials", partials)
        if call.content is not None and "forward" not in kernels:
            planner.scratch("content_partials", partial_rows * call.content.by_query.shape[3])


def _sizes(call: Call, splits: int) -> Sizes:
    """Each kernel fills in its own `num_tiles`."""
    _, num_heads, seqlen, _ = call.qkv.query.shape
    pattern, dropout, content = call.pattern, call.dropout, call.content
    threshold = dropout.threshold % 2**32 if dropout else 0
    return Sizes(
        seqlen=seqlen,
        num_heads=num_heads,
        group_size=num_heads // call.qkv.key.shape[1],
        window_left=pattern.left,
        window_right=pattern.right,
        block=pattern.block,
        bias_reach=0 if call.bias is None else call.bias.shape[1] // 2,
        bucket_reach=0 if content is None else len(content.buckets) // 2,
        num_columns=0 if content is None else content.by_query.shape[3],
        threshold_high=threshold >> 16,
        threshold_low=threshold & 0xFFFF,
        first_example=dropout.first_example if dropout else 0,
        first_head=dropout.first_head if dropout else 0,
        first_token=dropout.first_token if dropout else 0,
        max_splits=splits,
        num_tiles=0,
    )


def _features(call: Call, arch: int | str) -> dict[str, Any]:
    """The fields of `Config` that all kernels share."""
    pattern, (_, chosen, segment_ids, key_mask) = call.pattern, call.masks
    only_scaled = call.bias is None and call.content is None and call.softcap is None
    return {
        "head_dim": call.qkv.query.shape[3],
        "head_dim_v": call.qkv.value.shape[3],
        "precision": _precision(call.qkv.query.dtype, arch),
        "is_gfx9": str(arch).startswith("gfx9"),
        "is_causal": pattern.causal,
        "is_dilated": max(pattern.dilation) > 1,
        "has_blocks": pattern.block > 1,
        # One variant serves with and without an attention mask.
        "has_padding": any(mask is not None for mask in call.masks),
        "has_key_mask": key_mask is not None,
        "has_globals": chosen is not None,
        "has_global_qkv": chosen is not None and call.global_qkv is not None,
        "has_documents": segment_ids is not None,
        "has_content": call.content is not None,
        "has_softcap": call.softcap is not None,
        "has_dropout": call.dropout is not None,
        "scale_in_exp": only_scaled and call.score_scale > 1e-30,
    }


@functools.lru_cache(1024)
def _compiled_for(kernel: Kernel, tiles: Tiles, **features: Any) -> tuple[Config, dict[str, Any]]:
    """The kernel's `Config`, and Triton's options."""
    dim, dim_v = _padded(features["head_dim"]), _padded(features["head_dim_v"])
    partial_dims = {"forward": dim_v + 2, "backward_query": dim, "backward_key": dim + dim_v}
    config = Config(
        **features,
        padded_head_dim=dim,
        padded_head_dim_v=dim_v,
        tile_m=tiles.tile_m,
        tile_n=tiles.tile_n,
        tile_global=tiles.tile_global,
        partial_dim=partial_dims[kernel],
    )
    options = {"num_warps": tiles.num_warps, "num_stages": tiles.num_stages}
    if tiles.max_registers:
        options["maxnreg"] = tiles.max_registers
    return config, options | {"enable_fp_fusion": True}


def _precision(dtype: torch.dtype, arch: int | str) -> str:
    if dtype != torch.float32:
        return "ieee"
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if isinstance(arch, str):
        return "tf32" if allowed and arch == "gfx942" else "ieee"
    # Three TF32 products are about as exact as float32, and still use the tensor cores.
    return "tf32" if allowed else "tf32x3"


def _padded(head_dim: int) -> int:
    return max(1 << (head_dim - 1).bit_length(), 16)
