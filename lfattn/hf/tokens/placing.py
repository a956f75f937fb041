"""Gives the stock `forward` positions that its table has, and its tokens in the order to read."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.state.patched import SHARDING, STATE, State
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens import copies, hooks, input_checks, masks, overlap, positions, table_rows
from lfattn.hf.tokens.call import EncoderCall, running_call
from lfattn.hf.tracing import is_known


def apply(
    encoder: nn.Module,
    call: EncoderCall,
    passed: Inputs,
    tokens: Tensor,
    layout: masks.Layout,
    names: tuple[str, ...],
) -> tuple[Inputs, masks.Layout]:
    """`passed` and `layout`, as the `forward` whose parameters are `names` is to get them."""
    state, inputs = call.state, call.inputs
    family, settings = state.family, state.settings
    given = inputs.get("position_ids") if "position_ids" in names else None
    placed, restarts = positions.place(inputs, given, layout, state, call.is_foreign)
    can_place = "position_ids" in names or family.table is not None
    # Stock's defaults are slices of buffers that end where the table does.
    held = settings.table_length
    may_outrun = held is not None and not is_known(tokens.shape[1] <= held)
    shifts = _shifts_left(encoder, call, layout, can_place)
    needs_positions = may_outrun or (shifts and state.is_absolute)
    if placed is None and needs_positions and can_place and not family.relative:
        placed = positions.as_stock(inputs, tokens, state)
    lacks_types = "token_type_ids" in names and passed.get("token_type_ids") is None
    if (may_outrun or restarts) and state.slices_types and lacks_types:
        passed["token_type_ids"] = tokens.new_zeros(tokens.shape[:2], dtype=torch.long)
    if placed is not None and state.spare_positions is not None:
        placed = _within_table(encoder, state, placed, _goes_by_value(inputs, names, state))

    if placed is not None and restarts is not None:
        hooks.refuse_attribution(encoder)
        multiple = getattr(getattr(encoder, "config", None), "chunk_size_feed_forward", 0) or 1
        call.copies, layout, placed = overlap.plan(layout, placed, restarts, settings, multiple)
    if shifts:
        call.copies, layout, placed = copies.shifted_left(layout, placed, call.copies)
    if call.copies is not None:
        passed = copies.lengthened(passed, call.copies)
        if "attention_mask" in names and (real := layout.masks.attention_mask) is not None:
            real = real & call.copies.is_kept if family.pools_by_mask else real
            passed["attention_mask"] = real.long()
    if placed is not None and "position_ids" in names:
        passed["position_ids"] = placed
    elif placed is not None and family.table is not None:
        call.positions, table = placed, getattr(encoder, family.table.name)
        if not subclass.is_extended(table):  # `resize_position_embeddings` makes a new one
            subclass.extend(table, {"forward": family.table.forward})
    return passed, layout


def _shifts_left(
    encoder: nn.Module, call: EncoderCall, layout: masks.Layout, can_place: bool
) -> bool:
    """Whether a pooler could otherwise read padding, at which attention gives zeros."""
    state = call.state
    if not state.may_pool or state.family.banded or layout.pads_left is False:
        return False  # a banded model's stock attention gives those zeros too
    if is_known(layout.fits == 1):
        return False
    is_followed = state.family.appends and call.inputs.get("pixel_values") is not None
    is_fixed = call.is_foreign or is_followed or (state.is_absolute and not can_place)
    if not (is_fixed or state.settings.has_blocks or SHARDING in vars(encoder)):
        return True
    if layout.pads_left:
        raise ValueError(
            "This input is padded on the left, so a pooler or head that reads position 0 would "
            "get nothing of the text. Set the tokenizer's padding_side to 'right'."
        )
    return False


def around_buffers(module: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """For `__getattr__`. Code that we can't give positions slices these buffers to its length."""
    found, name = stock.run(inputs), inputs["name"]
    if name not in ("position_ids", "token_type_ids") or (call := running_call()) is None:
        return found
    # A foreign `forward` may add tokens of its own, such as a prompt.
    index = torch.arange(found.shape[-1] + call.length, device=found.device)
    return (index * (name == "position_ids")).view(*found.shape[:-1], -1)


def check_length(encoder: nn.Module, inputs: Inputs, names: tuple[str, ...]) -> None:
    """Before anything of that length is built."""
    state, tokens = getattr(encoder, STATE), input_checks.tokens_of(inputs)
    if state.spare_positions is None or tokens is None or _goes_by_value(inputs, names, state):
        return
    input_checks.check_batched(tokens)
    if (limit := _table_of(encoder, state).limit) < MAX_LENGTH:
        input_checks.check_length(tokens, limit)


def _goes_by_value(inputs: Inputs, names: tuple[str, ...], state: State) -> bool:
    """Whether the input may be longer than the table, with positions that all lie within it."""
    if "position_ids" in names and inputs.get("position_ids") is not None:
        return True
    can_place = "position_ids" in names or state.family.table is not None
    return can_place and masks.is_packed_by_name(inputs)


class _Table(NamedTuple):
    rows: int  # for positions
    limit: int  # the longest input
    needs_repeats: bool  # it can't look up a position past its rows


def _table_of(encoder: nn.Module, state: State) -> _Table:
    """It may have been resized or replaced since the patch."""
    settings = state.settings
    rows, table = getattr(encoder.config, state.family.length) - state.spare_positions, None
    if state.table is not None:
        table = encoder
        for name in state.table[0].split("."):
            table = getattr(table, name, None)
        weight = getattr(table, "weight", None)
        if isinstance(weight, Tensor) and weight.dim() == 2:  # a sharded model's may be flat
            rows = min(rows, weight.shape[0] - state.table[1])
    looks_beyond = hasattr(table, table_rows.BEYOND)
    # An adapter that was put around a sinusoid since has no rows for where that goes on.
    is_lost = settings.is_sinusoid and not looks_beyond and not hasattr(table, "get_embedding")
    limit = rows if settings.table_length is None or is_lost else settings.max_length or rows
    return _Table(rows, limit, table is not None and limit != rows and not looks_beyond)


def _within_table(encoder: nn.Module, state: State, placed: Tensor, by_value: bool) -> Tensor:
    (rows, limit, needs_repeats), first = _table_of(encoder, state), state.first_position
    if by_value:
        placed = input_checks.checked_positions(placed, limit + first)
    if not needs_repeats:
        return placed
    # Here, and not in the table, so that an adapter or a quantiser may stand around that.
    return table_rows.repeated(placed, rows + first, first, state.settings.stock_length or rows)
