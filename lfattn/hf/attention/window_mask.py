"""What the mask function hands to each layer's attention, in place of an N x N tensor."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask

from lfattn.core.call import Masks
from lfattn.core.pattern import Pattern
from lfattn.hf.attention import mask_rules, stock
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tracing import can_read, is_jit_tracing, is_known

# These only say that some layer has a window. The pattern is never taken from them.
_WINDOW_SETTINGS = ("sliding_window", "sliding_windows", "attention_chunk_size")
SHORT = 512  # tokens. Up to here there is little to gain, and a kernel takes seconds to build


@dataclasses.dataclass(eq=False)
class WindowMask:
    """A model that computes with it, as with a tensor, gets stock's mask and so stock's way."""

    request: Inputs  # the mask function's arguments, from which stock's mask can be made
    pattern: Pattern | None = None  # None for a short input that needs no mask in SDPA
    tokens: Masks = dataclasses.field(default_factory=Masks)  # (B, past + N)
    tensor: Tensor | None = None  # stock's mask, once the model has had it and may have changed it

    ndim = 4

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.request["batch_size"], 1, self.request["q_length"], self.request["kv_length"]

    @property
    def past(self) -> int:
        """How many cached keys come before the first query's own."""
        return cast(int, self.request["q_offset"] - self.request["kv_offset"])

    def for_stock(self) -> Tensor | None:
        """None where stock's attention needs no mask."""
        if self.pattern is not None and self.tensor is None:
            return stock.mask(self.request)
        return self.tensor

    def dense(self) -> Tensor:
        if self.tensor is None:
            self.tensor = self._rows_from(0)
        return self.tensor

    def _rows_from(self, first: int) -> Tensor:
        rows = {
            "q_offset": self.request["q_offset"] + first,
            "q_length": self.request["q_length"] - first,
        }
        no_skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return cast(Tensor, stock.mask(self.request | rows | no_skips))

    def to(self, where: Any = None, *args: Any, **kwargs: Any) -> "WindowMask | Tensor":
        """Layers may lie on several devices. Attention fetches what it needs from the first."""
        if isinstance(where, torch.device | int | str) and not args and "dtype" not in kwargs:
            return self
        return self.dense().to(*([] if where is None else [where]), *args, **kwargs)

    def __getitem__(self, index: Any) -> "WindowMask | Tensor":
        # For layers that share their keys, Gemma 4 takes the last rows, or all of them.
        is_cut = isinstance(index, tuple) and len(index) == 4 and self.tensor is None
        if is_cut and all(type(x) is slice and x.stop is None and x.step is None for x in index):
            if not any(x.start for x in index):
                return self
            if -self.shape[2] <= (index[2].start or 0) < 0:
                return self._rows_from(self.shape[2] + index[2].start)[index]
        return self.dense()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'WindowMask' object has no attribute {name!r}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return function(*_dense(args), **{name: _dense(x) for name, x in (kwargs or {}).items()})


def _as_tensor(method: str) -> Callable[..., object]:
    return lambda mask, *operands: getattr(mask.dense(), method)(*operands)


# Python looks operators up on the class, where `__getattr__` is not asked.
_OPERATORS = "eq ne lt le gt ge invert neg and or add sub mul radd rsub rmul setitem"
for _name in _OPERATORS.split():
    setattr(WindowMask, f"__{_name}__", _as_tensor(f"__{_name}__"))


def _dense(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)([_dense(item) for item in x])
    return x.dense() if isinstance(x, WindowMask) else x


def window_or_stock(request: Inputs, short: int) -> WindowMask | Tensor | None:
    """Stock's mask where the op doesn't serve, as for an input of at most `short` tokens."""
    offset = request.get("q_offset")
    if not _may_serve(request) or (isinstance(offset, Tensor) and not can_read(offset)):
        return stock.mask(request)
    if isinstance(offset, Tensor):  # a static cache's, which the layers will advance
        request = request | {"q_offset": int(offset)}
    if not _is_short(request, short) and (mask := _as_window(request)) is not None:
        return mask
    plain = stock.mask(request)
    # Gemma 4 allows for a causal mask that is left out only under the name "sdpa".
    return WindowMask(request) if plain is None and request["allow_is_causal_skip"] else plain


def _may_serve(request: Inputs) -> bool:
    """Not a step of decoding, nor a model with no window."""
    config = request.get("config")
    if is_jit_tracing() or request["q_length"] == 1 or not stock.support(config).fused:
        return False
    return bool(request.get("local_size")) or any(getattr(config, x, 0) for x in _WINDOW_SETTINGS)


def _is_short(request: Inputs, short: int) -> bool:
    """A dynamic length counts as long, so that one graph serves all."""
    length, past = request["q_length"], request["q_offset"] - request["kv_offset"]
    if past > length:  # the op has a query for each of those too, so it would do more than stock
        return True
    return is_known(past + length <= min(8 * (request.get("local_size") or short), short))


def _as_window(request: Inputs) -> WindowMask | None:
    """None unless the mask is a band, and each query's own key is among the keys."""
    batch, keys, start = request["batch_size"], request["kv_length"], request["kv_offset"]
    end = request["q_offset"] + request["q_length"]
    if request["q_offset"] < start or end > start + keys:
        return None
    places = torch.arange(start, end, device=request["device"])[None]
    reading = mask_rules.read(request["mask_function"], batch, places, request["use_vmap"])
    if reading is None or not (reading.pattern.causal or end == start + keys):
        return None
    real = prepare_padding_mask(request["attention_mask"], keys, start)
    if real is not None:
        real = real[:, start:end].bool().expand(batch, -1)
        if can_read(real) and real.all():  # this waits for a GPU once, as stock does
            real = None
    # As in stock, padding is still a query: a reader's loss and `generate` use its outputs.
    tokens = Masks(segment_ids=reading.segment_ids, key_mask=real)
    return WindowMask(request, reading.pattern, tokens)
