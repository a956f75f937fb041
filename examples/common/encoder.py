"""Loads the encoder that a recipe's options ask for: patched, already converted, or stock."""

import argparse
import contextlib
from typing import Any

from transformers import AutoConfig, AutoTokenizer

import lfattn

PAPER_LENGTH = 4096
_OF_PATCH = ("window", "positions", "global_projections", "trained_length", "global_words")


def declare(parser: argparse.ArgumentParser, model: str) -> None:
    parser.add_argument("--model", default=model, help=f"a name or a folder (default: {model})")
    parser.add_argument("--length", type=int, help="tokens in one pass (default: all)")
    parser.add_argument("--window", type=int, help="train the paper's model, with this window")
    parser.add_argument(
        "--positions",
        choices=("shared", "copied"),
        help="whether those past the table share its rows (default: copied only with --window)",
    )
    parser.add_argument(
        "--global-projections",
        action="store_true",
        default=None,
        help="train separate weights for the global tokens",
    )
    parser.add_argument("--trained-length", type=int, help="the longest input it was trained on")
    parser.add_argument("--stock", action="store_true", help="don't patch, to compare")


def use_trained(options: argparse.Namespace) -> None:
    """Without --train, --resume evaluates the model that --out holds."""
    if options.resume and not options.train:
        options.model = str(options.out)


def load(
    options: argparse.Namespace,
    head: Any,
    global_tokens: str,
    needs_head: bool = False,
    pretrains: bool = False,
    **kw: Any,
) -> Any:
    """The model, with `kw` in its config, and a tokenizer that holds the length to use.

    `global_tokens` are the paper's for this task. Without `--window`, the head's defaults apply.
    """
    if options.length is not None and options.length < 8:
        raise ValueError(f"--length must be at least 8 tokens, got {options.length}.")
    saved = getattr(AutoConfig.from_pretrained(options.model), "lfattn", None)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    patches = [f"--{x.replace('_', '-')}" for x in _OF_PATCH if getattr(options, x, None)]
    if options.stock and (saved or patches):
        raise ValueError(f"--stock takes no {patches[0] if patches else 'converted model'}.")
    has_globals = global_tokens != "none" or getattr(options, "global_words", None)
    if options.global_projections and not has_globals:
        raise ValueError("--global-projections would train nothing, as no token is global here.")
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
        given = _patch_options(options, lfattn.describe(model), global_tokens, pretrains)
        lfattn.patch(model, tokenizer=tokenizer, **given)
    if "pooling" in options:
        _choose_pooling(model, options, is_new=bool(report["missing_keys"]))
    if options.length or (pretrains and lfattn.describe(model).max_length is None):
        tokenizer.model_max_length = options.length or PAPER_LENGTH  # its blocks need an end
    return model, tokenizer


def _patch_options(
    options: argparse.Namespace, now: lfattn.Description, global_tokens: str, pretrains: bool
) -> dict[str, Any]:
    given = {x: getattr(options, x) for x in ("window", "global_projections", "trained_length")}
    is_paper = options.window or pretrains
    if is_paper or options.global_projections or (now.patched and not now.full_length):
        given["global_tokens"] = global_tokens
    positions = options.positions or ("copied" if is_paper and not now.patched else "shared")
    if now.patched and now.max_length:
        if options.positions == "shared":
            raise ValueError(
                f"{options.model} was converted with a length limit. Leave --positions out."
            )
        given["max_length"] = max(now.max_length, options.length or 0)
    elif positions == "copied":
        given["max_length"] = options.length or PAPER_LENGTH
    return given


def _choose_pooling(model: Any, options: argparse.Namespace, is_new: bool) -> None:
    """A new head reads the mean where the model allows it, unless someone has chosen otherwise."""
    now = lfattn.describe(model)
    if options.pooling not in (None, now.pooling):
        if options.stock or not options.train:
            raise ValueError(f"--pooling {options.pooling} needs --train, and no --stock.")
        lfattn.patch(model, pooling=options.pooling)
    elif is_new and not (options.pooling or options.stock or "pooling" in now.options):
        with contextlib.suppress(lfattn.UnsupportedModelError):
            lfattn.patch(model, pooling="mean")
