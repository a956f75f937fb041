"""Helpers that make and batch `global_attention_mask`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorWithFlattening

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.state.settings import USUAL_LENGTH
from lfattn.hf.tokens import pairs
from lfattn.hf.tokens.documents import Documents

_NAME = "global_attention_mask"


def question_mask(encoding: Any, question: int | None = None) -> Any:
    """The tokens that `global_tokens="question"` makes global, from a tokenizer's output for pairs.

    Args:
        encoding: what `tokenizer(questions, contexts)` returned, with a fast tokenizer.
        question: 0 if the questions are the first texts, and 1 if the second. By default it is
            each pair's shorter text, if that has under 512 tokens.

    Returns:
        A mask of the same shape and kind as `encoding["input_ids"]`.
    """
    if not getattr(encoding, "encodings", None):
        raise ValueError("question_mask needs the output of a fast tokenizer, as it came.")
    rows = []
    for one in encoding.encodings:
        parts, real = one.sequence_ids, torch.tensor([one.attention_mask]) == 1
        if 1 not in parts:
            raise ValueError("question_mask needs pairs: call tokenizer(questions, contexts).")
        documents, second = Documents(real, real, None), parts.index(1)
        last = max((at for at in range(second) if parts[at] == 0), default=int(documents.start))
        borders = pairs.Borders(torch.tensor([[second]]), torch.tensor([[last]]))
        longest = USUAL_LENGTH if question is None else MAX_LENGTH
        rows += pairs.question(documents, borders, longest, question).long().tolist()
    ids = encoding["input_ids"]
    if isinstance(ids, Tensor):
        return ids.new_tensor(rows)
    return rows[0] if isinstance(ids[0], int) else rows


@dataclasses.dataclass
class Collator:
    """Wraps one of transformers' collators, and pads `global_attention_mask` as that pads the rest.

    Args:
        inner: such as `DataCollatorWithPadding(tokenizer)`. Around `DataCollatorWithFlattening`,
            the batch also gets `seq_idx`, which keeps the packed documents apart.
    """

    inner: Callable[[list[dict[str, Any]]], Any]

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Any:
        batch = self.inner([{k: x for k, x in one.items() if k != _NAME} for one in examples])
        is_packed = isinstance(self.inner, DataCollatorWithFlattening)
        has_flags = any(_NAME in one for one in examples)
        if not (is_packed or has_flags):
            return batch
        ids = batch["input_ids"]
        as_ids = torch.as_tensor if isinstance(ids, Tensor) else Tensor.numpy
        if is_packed and "seq_idx" not in batch:  # `position_ids` alone don't split every model
            lengths = torch.tensor([len(one["input_ids"]) for one in examples])
            batch["seq_idx"] = as_ids(torch.repeat_interleave(lengths)[None])
        if has_flags:
            rows = [row for at, one in enumerate(examples) for row in _rows(one, at, ids.ndim == 3)]
            padded = self._padded([torch.cat(rows)] if is_packed else rows, ids.shape[-1])
            batch[_NAME] = as_ids(padded.view(ids.shape))
        return batch

    def _padded(self, rows: list[Tensor], length: int) -> Tensor:
        tokenizer = getattr(self.inner, "tokenizer", None)
        on_the_left = getattr(tokenizer, "padding_side", "right") == "left"
        padded = torch.zeros(len(rows), length, dtype=torch.long)
        for row, flags in zip(padded, rows, strict=True):
            start = length - len(flags) if on_the_left else 0
            row[start : start + len(flags)] = flags
        return padded


def _rows(example: Mapping[str, Any], index: int, has_choices: bool) -> Iterator[Tensor]:
    """Its flags, or those of each of its choices."""
    ids, given = example["input_ids"], example.get(_NAME)
    choices = itertools.zip_longest(ids, () if given is None else given)
    for tokens, flags in choices if has_choices else [(ids, given)]:
        length = 0 if tokens is None else len(tokens)
        if flags is None or len(flags) != length:
            found = "none" if flags is None else f"{len(flags)} entries"
            raise ValueError(
                f"Example {index} of this batch has {length} tokens, and {found} in {_NAME}. "
                "Give every example one entry for each token."
            )
        yield torch.as_tensor(flags).long()
