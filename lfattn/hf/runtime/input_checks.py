"""Checks on a model's inputs. Compiled code can't branch on their values, but an op can."""

import warnings

import torch
from torch import Tensor, nn

from lfattn.core.call import Masks
from lfattn.core.dispatch import is_transformed
from lfattn.hf.runtime.subclass import Inputs
from lfattn.ops.onnx import exporters


def wants_weights(encoder: nn.Module, inputs: Inputs) -> bool:
    return _asked(encoder, inputs, "output_attentions")


def wants_router_logits(encoder: nn.Module, inputs: Inputs) -> bool:
    return _asked(encoder, inputs, "output_router_logits")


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
                "and takes no cache or past_key_values. Leave it out. In place of prefix tuning, "
                "use prompt tuning or LoRA."
            )


def refuse_old_exporter() -> None:
    """Early, since it would first trip over the keywords that a patch adds to `forward`."""
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        exporters.refuse_old_exporter()


def check_batched(tokens: Tensor) -> None:
    if tokens.dim() < 2:
        raise ValueError(
            f"input_ids must have shape (batch, length), got {tuple(tokens.shape)}. "
            "Add a batch dimension with input_ids[None]."
        )


def check_length(tokens: Tensor, limit: int) -> None:
    length = tokens.shape[1]
    if length > limit:
        raise ValueError(
            f"input_ids has {int(length)} tokens, but the position table holds {limit}. Call "
            f"lfattn.patch(model, max_length={int(length)}), or truncate the input."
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


def warn_of_packing(inputs: Inputs, masks: Masks, first_position: int) -> None:
    """`position_ids` alone mean what they mean to stock, which may not be what a collator meant."""
    positions = inputs.get("position_ids")
    if positions is None or inputs.get("attention_mask") is not None or not can_read(positions):
        return
    if inputs.get("seq_idx") is not None or inputs.get("cu_seq_lens_q") is not None:
        return
    if (masks.segment_ids is None or first_position > 0) and (positions[..., 1:] == 0).any():
        problem = "keep packed documents apart by them"
        problem = problem if masks.segment_ids is None else "count positions from 0"
        warnings.warn(
            f"position_ids start again at 0, but this model doesn't {problem}, patched or not. "
            "Pass seq_idx= too, as lfattn.Collator does.",
            stacklevel=2,
        )


def checked_mask(mask: Tensor) -> Tensor:
    """`mask` as bool. Integers go unchecked when compiled, to spare a GPU the wait."""
    if mask.dtype != torch.bool and can_read(mask):
        _check_mask(mask)
    elif mask.is_floating_point() and not torch.onnx.is_in_onnx_export():
        mask = _compiled_check(mask, 0)
    return mask != 0


def checked_positions(positions: Tensor, rows: int) -> Tensor:
    if can_read(positions):
        _check_positions(positions, rows)
    elif positions.is_cpu and not torch.onnx.is_in_onnx_export():
        # Inductor's own bounds check would abort the process.
        positions = _compiled_check(positions, rows)
    return positions


def can_read(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if type(x) is not Tensor or is_transformed(x):
        return False
    return not (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


@torch.library.custom_op(
    "lfattn::_check_input", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _compiled_check(x: Tensor, rows: int) -> Tensor:
    """Positions in a table of `rows`, or with 0 an attention mask."""
    if rows:
        _check_positions(x, rows)
    else:
        _check_mask(x)
    return x.clone()


_compiled_check.register_fake(lambda x, rows: x.clone())


def _check_mask(mask: Tensor) -> None:
    odd = mask[(mask != 0) & (mask != 1)]
    fix = "Pass 1 for real tokens and 0 for padding: `mask == 0` for an additive mask."
    if len(odd) > 0 and odd.min() > 1:
        raise ValueError(
            f"attention_mask holds {odd.max().item()}, and values above 1 are ambiguous. Mark "
            "global tokens with global_attention_mask=, and number packed documents with seq_idx=."
        )
    if len(odd) > 0:
        raise ValueError(f"attention_mask holds {odd.min().item()}. {fix}")
    if mask.is_floating_point() and mask.numel() > 0 and not mask.any():
        raise ValueError(f"attention_mask is all 0.0, which would mean only padding. {fix}")


def _check_positions(positions: Tensor, rows: int) -> None:
    outside = positions[(positions < 0) | (positions >= rows)]
    if len(outside) > 0:
        raise ValueError(
            f"position_ids holds {int(outside.max())}, but the position table goes from 0 to "
            f"{rows - 1}. Patch the model with a larger max_length, or shorten the document."
        )
