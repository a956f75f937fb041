"""In inference, runs an uneven batch as groups of like length, so that none pays for padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lfattn.core.nested import Nested, tensors_in, with_tensors
from lfattn.hf.state.patched import STATE, State
from lfattn.hf.state.settings import ANY
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens import hooks, input_checks, masks
from lfattn.hf.tokens.documents import Documents
from lfattn.hf.tracing import can_read

# Tokens of padding that take as long as one more call does. A GPU is then bound by its launches.
_CPU_CALL, _GPU_CALL = 64, 16384


class Group(NamedTuple):
    rows: list[int]
    starts: list[int]  # each row's first column
    length: int


def groups(encoder: nn.Module, inputs: Inputs, stock: Stock) -> list[Group]:
    """Empty if the batch should run as it is."""
    mask, state = inputs.get("attention_mask"), getattr(encoder, STATE)
    if torch.is_grad_enabled() or not isinstance(mask, Tensor) or not can_read(mask):
        return []
    overhead = _CPU_CALL if mask.is_cpu else _GPU_CALL
    if mask.dim() != 2 or mask.numel() <= overhead or masks.fits(state, mask.shape[1]):
        return []
    if encoder.training or stock.signature.is_foreign or not _can_split(encoder, inputs, state):
        return []
    documents = Documents(mask, mask != 0, None)
    sound = input_checks.is_sound(mask).expand_as(documents.end)
    starts, ends, (is_sound, *_) = torch.cat([documents.start, documents.end, sound], 1).T.tolist()
    pads_left = any(0 < start <= end for start, end in zip(starts, ends, strict=True))
    if not is_sound or masks.fits(state, mask.shape[1], pads_left):
        return []  # the whole call reports a bad mask, or reads it in its family's way
    starts = [x if end >= _moves_from(state) else 0 for x, end in zip(starts, ends, strict=True)]
    found = _grouped(
        starts, [max(end + 1 - x, 1) for x, end in zip(starts, ends, strict=True)], overhead
    )
    saved = mask.numel() - sum(len(x.rows) * x.length for x in found)
    return found if saved > overhead and not hooks.sees_calls(encoder) else []


def _can_split(encoder: nn.Module, inputs: Inputs, state: State) -> bool:
    """Only if each input and output goes by row, and nothing reads a row's last position."""
    shape, family = inputs["attention_mask"].shape, state.family
    if not family.text or family.reads_padding or family.appends:
        return False
    if input_checks.looks_within(encoder, inputs):
        return False
    for name, x in inputs.items():
        if x is not None and name.startswith(("cu_seq_lens", "encoder_", "query_", "lengths")):
            return False
        if isinstance(x, Tensor) and x.shape[:2] not in (shape, shape[:1], (1, shape[1])):
            return False
    return True


def _moves_from(state: State) -> float:
    """A document that ends here or later gets the same outputs without the padding before it."""
    settings = state.settings
    if settings.has_blocks or (state.is_absolute and settings.asked_length != ANY):
        return torch.inf
    return max(
        x or 0 for x in (settings.stock_length, settings.full_length, settings.trained_length)
    )


def _grouped(starts: list[int], lengths: list[int], overhead: int) -> list[Group]:
    found: list[Group] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += found[-1].length - lengths[row] if found else 0
        if not found or padding > overhead:
            found.append(Group([], [], lengths[row]))
            padding = 0
        found[-1].rows.append(row)
        found[-1].starts.append(starts[row])
    return found


def taken(inputs: Inputs, group: Group) -> Inputs:
    batch, length = inputs["attention_mask"].shape
    rows = torch.tensor(group.rows)
    columns = torch.tensor(group.starts)[:, None] + torch.arange(group.length)

    def part(x: Tensor) -> Tensor:
        if x.dim() == 1:
            return x[rows]
        return x.expand(batch, *x.shape[1:])[rows[:, None], columns.clamp(max=length - 1)]

    found = {name: part(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}
    mask = found["attention_mask"]
    return found | {"attention_mask": mask * (columns < length).to(mask.device)}


def joined(results: Sequence[Nested], groups: Sequence[Group], mask: Tensor) -> Nested:
    """Padding on the left gets the first token's output, for a pooler, and other padding zeros."""
    batch, length = mask.shape

    def whole(parts: Sequence[Tensor]) -> Tensor:
        first = parts[0]
        by_token = first.dim() > 2
        out = first.new_zeros(batch, *((length, first.shape[2]) if by_token else first.shape[1:]))
        for part, group in zip(parts, groups, strict=True):
            if not by_token:
                out[group.rows] = part
                continue
            for row, start, x in zip(group.rows, group.starts, part, strict=True):
                out[row, :start], out[row, start : start + group.length] = x[0], x[: length - start]
        return out

    return with_tensors(results[0], map(whole, zip(*map(tensors_in, results), strict=True)))
