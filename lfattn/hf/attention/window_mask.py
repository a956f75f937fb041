"""What the mask function hands to each layer's attention, in place of an N x N tensor."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.masking_utils import prepare_padding_mask

from lfattn.core.call import Masks
from lfattn.core.pattern import Pattern
from lfattn.hf.attention import mask_rules, stock
from lfattn.hf.runtime.input_checks import can_read, is_jit_tracing, is_known
from lfattn.hf.runtime.subclass import Inputs

# These only say that some layer has a window. The pattern is never taken from them.
_WINDOW_SETTINGS = ("sliding_window", "sliding_windows", "attention_chunk_size")
LONG = 512


@dataclasses.dataclass(eq=False)
class WindowMask:
    """A model that computes with it, as with a tensor, gets stock's mask and so stock's way."""

    patterns: tuple[Pattern, ...]  # one for all layers, or one for each
    tokens: Masks  # (B, past + N)
    past: int  # how many cached keys come before the first query's own
    request: Inputs  # the mask function's arguments, from which stock's mask can be made
    is_short: bool = False  # so that stock's way is faster
    short_mask: Tensor | None = None  # stock's for a short input, made once for all layers
    # An additive mask for the last query, if that may be padding, which the op skips.
    last_row: Tensor | None = None

    ndim = 4

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.request["batch_size"], 1, self.request["q_length"], self.request["kv_length"]

    def pattern_of(self, module: nn.Module) -> Pattern:
        return self.patterns[0 if len(self.patterns) == 1 else cast(int, module.layer_idx)]

    def for_stock(self) -> Tensor | None:
        """None where stock's attention needs no mask."""
        return self.short_mask if self.is_short else stock.mask(self.request)

    def dense(self, first_row: int = 0) -> Tensor:
        rows = {
            "q_offset": self.request["q_offset"] + first_row,
            "q_length": self.request["q_length"] - first_row,
        }
        no_skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return cast(Tensor, stock.mask(self.request | rows | no_skips))

    def to(self, where: Any = None, *args: Any, **kwargs: Any) -> "WindowMask | Tensor":
        """Layers may lie on several devices. Attention fetches what it needs from the first."""
        if isinstance(where, torch.device | int | str) and not args and "dtype" not in kwargs:
            return self
        return self.dense().to(*([] if where is None else [where]), *args, **kwargs)

    def __getitem__(self, index: Any) -> Tensor:
        # Gemma 4 takes the last rows of a long prompt's mask.
        if isinstance(index, tuple) and len(index) == 4 and all(type(x) is slice for x in index):
            rows = index[2]
            if rows.stop is None and rows.start is not None and -self.shape[2] <= rows.start < 0:
                last_rows = self.dense(self.shape[2] + rows.start)
                return last_rows[index]
        return self.dense()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'WindowMask' object has no attribute {name!r}")
        return getattr(self.dense(), name)

    def __eq__(self, other: Any) -> Any:
        return self.dense() == other

    def __ne__(self, other: Any) -> Any:
        return self.dense() != other

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return function(*_dense(args), **{name: _dense(x) for name, x in (kwargs or {}).items()})


def _dense(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)([_dense(item) for item in x])
    return x.dense() if isinstance(x, WindowMask) else x


def of(request: Inputs) -> WindowMask | None:
    """None for a step of decoding, a model with no window, and what isn't recognised."""
    config, length = request.get("config"), request["q_length"]
    if is_jit_tracing() or length == 1 or not stock.support(config).fused:
        return None
    if not (request.get("local_size") or any(getattr(config, x, 0) for x in _WINDOW_SETTINGS)):
        return None
    if isinstance(request["q_offset"], Tensor):  # a static cache's, which the layers will advance
        if not can_read(request["q_offset"]):
            return None
        request = request | {"q_offset": int(request["q_offset"])}

    batch, keys, start = request["batch_size"], request["kv_length"], request["kv_offset"]
    past = request["q_offset"] - start
    if past < 0 or past + length > keys:
        return None
    places = torch.arange(start, start + past + length, device=request["device"])[None]
    reading = mask_rules.read(
        request["mask_function"], batch, places, request.get("use_vmap", False)
    )
    if reading is None or not (reading.pattern.causal or past + length == keys):
        return None

    mask = WindowMask((reading.pattern,), Masks(segment_ids=reading.segment_ids), past, request)
    if _is_short(length, past, reading.pattern):
        mask.is_short, mask.short_mask = True, stock.mask(request)
    elif (real := prepare_padding_mask(request["attention_mask"], keys, start)) is not None:
        real = real[:, start : start + past + length].bool().expand(batch, -1)
        is_padded, pads_last = _padding(real)
        mask.tokens = mask.tokens._replace(attention_mask=real if is_padded else None)
        if pads_last and reading.pattern.causal:
            mask.last_row = _last_row(reading, real, request["dtype"])
    return mask


def _is_short(length: int, past: int, pattern: Pattern) -> bool:
    """A dynamic length counts as long, so that one graph serves all."""
    if past > length:  # the op has a query for each of those too, so it would do more than stock
        return True
    return is_known(length < min(4 * (pattern.left + pattern.right + 1), LONG))


def _padding(real: Tensor) -> list[bool]:
    """Whether there may be some at all, and at the end. It waits for a GPU once, as stock does."""
    if not can_read(real):
        return [True, True]
    return (~torch.stack([real.all(), real[:, -1].all()])).tolist()


def _last_row(reading: mask_rules.Reading, real: Tensor, dtype: torch.dtype) -> Tensor:
    """`generate` goes on from the last token, even if that is padding."""
    behind = torch.arange(real.shape[1], device=real.device).flip(0)
    seen = real & (behind <= reading.pattern.left)
    if reading.segment_ids is not None:
        seen = seen & (reading.segment_ids == reading.segment_ids[:, -1:])
    return torch.where(seen, real.new_zeros((), dtype=dtype), torch.finfo(dtype).min)[:, None, None]
