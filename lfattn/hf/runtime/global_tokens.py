"""Which tokens are global when a call brings no `global_attention_mask`."""

import warnings

import torch
from torch import Tensor

from lfattn.hf.runtime.documents import NOWHERE, Documents
from lfattn.hf.runtime.settings import Settings
from lfattn.hf.runtime.subclass import Inputs


def by_rule(inputs: Inputs, documents: Documents, settings: Settings) -> Tensor | None:
    rule = settings.rule
    if rule == "none" or len(rule) == 0:
        return None
    if not isinstance(rule, str):
        if inputs.get("input_ids") is None:
            raise ValueError(
                "This model picks its global tokens by id, and got inputs_embeds in place of "
                "input_ids. Pass global_attention_mask= with them."
            )
        return torch.stack([inputs["input_ids"] == token for token in rule]).any(0)
    if rule == "class":
        index, (before, after) = documents.index, settings.class_tokens
        return (index < documents.start + before) | (index > documents.end - after)
    first = documents.index == documents.start
    if rule == "first":
        return first
    ends = first | (documents.index == documents.end)
    second = _second_text(inputs, documents, settings) if rule == "question" else None
    if second is None:
        if rule == "question" and inputs.get("inputs_embeds") is not None:
            _report_unread_pairs(settings)
        return ends
    is_pair = second < documents.end  # one last token is a suffix, as mBART's language is
    if settings.full_length is not None:
        # Nobody asked for this rule, and so long a first text is a document, not a question.
        is_pair = is_pair & (second - documents.start < settings.full_length)
    # ONNX Runtime has no `where` for bools.
    return (is_pair & documents.real & (documents.index < second)) | (~is_pair & ends)


def _report_unread_pairs(settings: Settings) -> None:
    message = (
        "This model makes a pair's first text global, and can't find it in inputs_embeds. Pass "
        "token_type_ids= or global_attention_mask= with them, or patch with global_tokens='ends'."
    )
    if settings.full_length is None:
        raise ValueError(message)
    if not torch.compiler.is_compiling():
        warnings.warn(message, stacklevel=2)


def _second_text(inputs: Inputs, documents: Documents, settings: Settings) -> Tensor | None:
    """Where each document's begins, or `NOWHERE`. None if the input can't tell."""
    real, index, found = documents.real, documents.index, None
    ids, types = (_fitted(inputs.get(name), real) for name in ("input_ids", "token_type_ids"))
    if ids is not None:
        is_separator = _separators(ids, documents, settings)
        first = documents.first(real & is_separator & (index > documents.start))
        found = documents.first(real & ~is_separator & (index > first))  # RoBERTa puts two
        if settings.full_length is not None:
            # Unasked, take only a whole pair for one: masked LM joins many texts, and cuts them.
            closing = documents.first(real & is_separator & (index > found))
            found = torch.where(closing == documents.end, found, NOWHERE)
    if types is not None:
        changed = documents.first(real & (types != documents.at(types, documents.start)))
        found = changed if found is None else torch.where(changed < NOWHERE, changed, found)
    return found


def _separators(ids: Tensor, documents: Documents, settings: Settings) -> Tensor:
    if settings.separator is not None:
        return ids == settings.separator
    # DistilBERT's config doesn't name it, but it also ends each input.
    last = documents.at(ids, documents.end)
    if settings.full_length is None:
        return ids == last
    # Unasked, trust that only where it follows the first token's id, as [SEP] follows [CLS].
    return (ids == last) & (last == documents.at(ids, documents.start) + 1)


def _fitted(x: Tensor | None, real: Tensor) -> Tensor | None:
    """As (B, N). TAPAS has several kinds of token type, and the first marks the texts."""
    if x is None or x.dim() < 2 or x.shape[1] != real.shape[1]:
        return None
    return (x[..., 0] if x.dim() == 3 else x).to(real.device).expand_as(real)
