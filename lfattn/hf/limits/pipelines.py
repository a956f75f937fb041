"""A pipeline reads as far as the model in it, in whichever order the two came together."""

import copy
import functools
import sys
from typing import Any

from torch import nn

from lfattn.hf.limits import holders, tokenizers
from lfattn.hf.limits.encoding import LIMIT, STOCK, marked
from lfattn.hf.limits.tokenizers import Tokenizer
from lfattn.hf.state.patched import patched_encoders
from lfattn.hf.surgery.subclass import EXTENDED

MODULE = "transformers.pipelines.base"  # slow to import, so it is left to the user


def module_in(given: object) -> tuple[nn.Module, list[Tokenizer]]:
    """With the tokenizer of a pipeline."""
    model, tokenizer = given, None
    if isinstance(given, getattr(sys.modules.get(MODULE), "Pipeline", ())):
        model, tokenizer = vars(given)["model"], vars(given).get("tokenizer")
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a pipeline or a torch module, got a {type(model).__name__}. "
            "Pass what pipeline or AutoModel.from_pretrained returns."
        )
    return model, [tokenizer] if isinstance(tokenizer, Tokenizer) else []


def watch() -> None:
    pipeline = sys.modules[MODULE].Pipeline
    original = pipeline.__call__

    @functools.wraps(original)
    def call(self: Any, *args: object, **kwargs: object) -> object:
        if EXTENDED and isinstance(getattr(self, "model", None), nn.Module):
            _match_tokenizer(self)
        return original(self, *args, **kwargs)

    pipeline.__call__ = call


def _match_tokenizer(pipeline: Any) -> None:
    """It gets a copy, since its tokenizer may also serve another model."""
    tokenizer, encoders = getattr(pipeline, "tokenizer", None), patched_encoders(pipeline.model)
    if not isinstance(tokenizer, Tokenizer):
        return
    readers = [*filter(holders.reads_text, encoders)]
    if readers and holders.is_behind(tokenizer, readers):
        pipeline.tokenizer = copy.deepcopy(tokenizer)
        holders.lengthen_for(pipeline.tokenizer, readers)
    elif (
        not encoders
        and marked(tokenizer, STOCK)
        and tokenizer.model_max_length >= marked(tokenizer, LIMIT)
    ):
        pipeline.tokenizer = copy.deepcopy(tokenizer)
        tokenizers.restore(pipeline.tokenizer, tokenizers.stock_limit(tokenizer))
