"""Checks on a model's inputs. Compiled code can't branch on their values, but an op can.

The host waits for a GPU no more often than under the stock model. Other checks run on the GPU.
"""

from typing import NoReturn

import torch
from torch import Tensor, nn

from lfattn.core import torch_private
from lfattn.hf.state.patched import OTHER_PATCHES, active_adapters, other_patch
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tracing import can_read, is_jit_tracing, on_gpu
from lfattn.ops.onnx import exporters

_ONES_AND_ZEROS = "Pass 1 for real tokens and 0 for padding: `mask == 0` for an additive mask."
_LARGER_TABLE = "Shorten the document, or patch the model with a larger max_length."
NO_GLOBALS = "it can have no global tokens, whose position bias would be N x N"
PAIR_MASK = "it has a mask over pairs of tokens, and not only padding"
TWO_WAY = "If it is meant to look both ways, set is_causal=False in its config"
_MASK = 0  # for `_check`, in place of a table's rows


class OtherAttentionError(ValueError):
    """A model's own code asks for what the op doesn't compute. Its argument says what."""

    def __str__(self) -> str:
        return f"lfattn can't compute this model's attention: {self.args[0]}."


def tokens_of(inputs: Inputs) -> Tensor | None:
    ids: Tensor | None = inputs.get("input_ids")
    return inputs.get("inputs_embeds") if ids is None else ids


def wants_weights(encoder: nn.Module, inputs: Inputs) -> bool:
    return _asked(encoder, inputs, "output_attentions")


def looks_within(encoder: nn.Module, inputs: Inputs) -> bool:
    """Whether the caller wants outputs from within the layers, in the shape of the whole batch."""
    return wants_weights(encoder, inputs) or _asked(encoder, inputs, "output_router_logits")


def _asked(encoder: nn.Module, inputs: Inputs, name: str) -> bool:
    asked = inputs.get(name)
    if asked is None and hasattr(encoder, "config"):
        asked = getattr(encoder.config, name, False)
    return bool(asked)


def refuse_options(inputs: Inputs, causal: bool) -> None:
    if inputs.get("is_causal") and not causal:
        raise ValueError("is_causal=True is not supported by a patched encoder. Leave it off.")
    if inputs.get("segment_ids") is not None:
        raise ValueError(
            "segment_ids is ambiguous on a model. Number packed documents with seq_idx=, and the "
            "sentences of a pair with token_type_ids=."
        )
    for name in ("cache", "past_key_values"):
        if inputs.get(name) is not None:
            raise ValueError(
                f"{name} is not supported by a patched encoder, which attends over its input alone "
                "and takes no cache or past_key_values. Leave it out, or give generate "
                "use_cache=False. In place of prefix tuning, use prompt tuning or LoRA."
            )


def refuse_old_exporter() -> None:
    """Early, since it would first trip over the keywords that a patch adds to `forward`."""
    if is_jit_tracing() and torch.onnx.is_in_onnx_export():
        exporters.refuse_old_exporter()


def check_batched(tokens: Tensor) -> None:
    if tokens.dim() < 2:
        raise ValueError(
            f"input_ids must have shape (batch, length), got {tuple(tokens.shape)}. "
            "Add a batch dimension with input_ids[None]."
        )


def check_length(tokens: Tensor, limit: int) -> None:
    if (length := tokens.shape[1]) > limit:
        raise ValueError(
            f"input_ids has {int(length)} tokens, but the position table holds {limit}. Call "
            f"lfattn.patch(model, max_length={int(length)}), or truncate the input. With "
            "max_length='any' there is no limit."
        )


def per_token(name: str, x: object, tokens: Tensor) -> Tensor | None:
    if x is None:
        return None
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got a {type(x).__name__}.")
    batch, length = tokens.shape[:2]
    # Multiple-choice heads fold the choices into the batch, but not for keywords new to them.
    if name != "attention_mask" and x.dim() == 3:
        x = x.flatten(0, 1)
    if x.dim() != 2 or x.shape[0] != batch or x.shape[1] != length:
        raise ValueError(
            f"{name} must have shape (batch, length) = ({batch}, {length}), got {tuple(x.shape)}. "
            "A patched model takes one entry for each token, and no mask over pairs of tokens."
        )
    return x.to(tokens.device)


def by_key(mask: Tensor | None) -> Tensor | None:
    """The (B, N) ones and zeros behind a mask that has reached attention."""
    if mask is None:
        return None
    if mask.dim() != 4 or mask.shape[1] != 1 or (mask.shape[2] != 1 and mask.stride(2) != 0):
        raise OtherAttentionError(PAIR_MASK)
    return mask[:, 0, 0].exp() if mask.is_floating_point() else mask[:, 0, 0]


def check_adapters(model: nn.Module, prompt: str | None = None) -> None:
    """PEFT has more ways to use an adapter than `set_adapter`. Earlier releases listed None."""
    others = getattr(model, OTHER_PATCHES, {})
    if not any(name and entry is not None for name, entry in others.items()):
        return
    used = [prompt] if prompt else active_adapters(model)
    mixing = []  # the hooks by which PEFT gives each row of a batch its own adapter
    for layer in model.modules():
        used += vars(layer).get("merged_adapters", [])
        for hook in torch_private.hooks_on(layer, "forward_pre"):
            if names := getattr(hook, "keywords", {}).get("adapter_names"):
                used += names
                mixing.append((layer, hook))
    if wrong := [name for name in used if others.get(name) is not None]:
        for layer, hook in mixing:  # which PEFT would leave on after an error
            torch_private.remove_pre_hook(layer, hook)
        raise other_patch(wrong[0])


def real_tokens(mask: Tensor, may_wait: bool) -> tuple[Tensor | None, bool | None]:
    """`mask` as bool, or None if that is known to be all true: kernels are faster without.

    Also whether it has padding on the left, or None if that can't be read.
    """
    is_bool, is_readable = mask.dtype == torch.bool, can_read(mask)
    if is_readable and not on_gpu(mask) and mask.eq(1).all():
        return None, False  # the checks below would show in the time of a short query
    if is_readable and (may_wait or not on_gpu(mask)):
        real = mask != 0
        facts = [real.all(), _pads_left(real), *([] if is_bool else [is_sound(mask)])]
        is_full, pads_left, *soundness = torch.stack(facts).tolist()
        if not all(soundness):
            _refuse_mask(mask)
        return None if is_full else real, pads_left
    if is_readable and not is_bool:
        _check(mask, _MASK)
    elif mask.is_floating_point() and not torch.onnx.is_in_onnx_export():
        mask = _compiled_check(mask, _MASK)  # and any nonzero integer counts as real
    return mask != 0, None


def _pads_left(real: Tensor) -> Tensor:
    return (~real[:, :1] & real).any()


def checked_positions(positions: Tensor, rows: int) -> Tensor:
    if can_read(positions):
        _check(positions, rows)
    elif positions.is_cpu and not torch.onnx.is_in_onnx_export():
        # Inductor's own bounds check would abort the process.
        positions = _compiled_check(positions, rows)
    return positions


@torch.library.custom_op("lfattn::_check_input", mutates_args=())
def _compiled_check(x: Tensor, rows: int) -> Tensor:
    _check(x, rows)
    return x.clone()


_compiled_check.register_fake(lambda x, rows: x.clone())


def _check(x: Tensor, rows: int) -> None:
    """Positions in a table of `rows`, or an attention mask."""
    is_valid = ((x >= 0) & (x < rows)).all() if rows else is_sound(x)
    if on_gpu(x):
        fix = f"position_ids. {_LARGER_TABLE}" if rows else f"attention_mask. {_ONES_AND_ZEROS}"
        torch_private.device_assert(is_valid, f"lfattn: bad {fix}")
    elif not is_valid and rows:
        raise ValueError(
            f"position_ids holds {int(x[(x < 0) | (x >= rows)].max())}, but the position table "
            f"goes from 0 to {rows - 1}. {_LARGER_TABLE}"
        )
    elif not is_valid:
        _refuse_mask(x)


def is_sound(mask: Tensor) -> Tensor:
    is_binary = (mask == (mask != 0)).all()
    return is_binary & mask.any() if mask.is_floating_point() and mask.numel() else is_binary


def _refuse_mask(mask: Tensor) -> NoReturn:
    odd = mask[(mask != 0) & (mask != 1)]
    if len(odd) > 0 and odd.min() > 1:
        raise ValueError(
            f"attention_mask holds {odd.max().item()}, and values above 1 are ambiguous. Mark "
            "global tokens with global_attention_mask=, and number packed documents with seq_idx=."
        )
    problem = (
        f"holds {odd.min().item()}" if len(odd) else "is all 0.0, which would mean only padding"
    )
    raise ValueError(f"attention_mask {problem}. {_ONES_AND_ZEROS}")
