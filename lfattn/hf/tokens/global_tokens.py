"""Which tokens are global when a call brings no `global_attention_mask`."""

import torch
from torch import Tensor

from lfattn.hf.state.settings import Settings
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens import pairs
from lfattn.hf.tokens.documents import Documents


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
    index = documents.index
    if rule == "class":
        before, after = settings.class_tokens
        return (index < documents.start + before) | (index > documents.end - after)
    if rule == "first":
        return index == documents.start
    if rule == "ends":
        return documents.ends
    if rule == "first_text":
        return pairs.first_text(inputs, documents, settings)
    return pairs.question(
        documents, pairs.borders(inputs, documents, settings), settings.longest_question
    )
