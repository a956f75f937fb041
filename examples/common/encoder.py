"""Loads the encoder that a recipe's options ask for: patched, already converted, or stock."""

import argparse
from typing import Any

from transformers import AutoConfig, AutoTokenizer

import lfattn


def declare(parser: argparse.ArgumentParser, model: str) -> None:
    parser.add_argument("--model", default=model, help=f"a name or a folder (default: {model})")
    parser.add_argument("--length", type=int, help="tokens in one pass (default: 4096)")
    parser.add_argument(
        "--window", type=int, help="default: 512, or less for a short trained length"
    )
    parser.add_argument("--trained-length", type=int, help="the longest input it was trained on")
    parser.add_argument("--stock", action="store_true", help="don't patch, to compare")


def use_trained(options: argparse.Namespace) -> None:
    """Without --train, --resume evaluates the model that --out holds."""
    if options.resume and not options.train:
        options.model = str(options.out)


def load(
    options: argparse.Namespace, head: Any, global_tokens: str, needs_head: bool = False, **kw: Any
) -> Any:
    """The model, with `kw` in its config, and a tokenizer that holds the length to use."""
    if options.length is not None and options.length < 8:
        raise ValueError(f"--length must be at least 8 tokens, got {options.length}.")
    saved = getattr(AutoConfig.from_pretrained(options.model), "lfattn", None)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    if options.stock and (saved or options.window or options.trained_length):
        raise ValueError("--stock takes no --window or --trained-length, and no converted model.")
    model, report = head.from_pretrained(options.model, output_loading_info=True, **kw)
    if needs_head and report["missing_keys"]:
        raise ValueError(
            f"{options.model} was not trained for this task: it has no "
            f"{min(report['missing_keys'])}. Pass --train, or another --model."
        )
    # Weights mapped from a file are unaligned, and then round otherwise than they did in training.
    for weight in model.parameters():
        weight.data = weight.data.clone()

    if options.stock:
        limit = min(tokenizer.model_max_length, model.config.max_position_embeddings)
        if (options.length or 0) > limit:
            raise ValueError(
                f"--stock reads at most {limit} tokens, got --length {options.length}."
            )
        tokenizer.model_max_length = limit
    else:
        kept = dict(lfattn.describe(model).options)
        if kept.get("max_length") != "any":
            kept["max_length"] = max(kept.get("max_length") or 0, options.length or 0) or None
        given = {"window": options.window, "trained_length": options.trained_length}
        kept |= {name: x for name, x in given.items() if x is not None}
        if not kept.get("balance"):  # which goes with the question rule
            kept["global_tokens"] = global_tokens
        lfattn.patch(model, tokenizer=tokenizer, **kept)
    tokenizer.model_max_length = options.length or min(tokenizer.model_max_length, 2**29)
    return model, tokenizer
