"""Fill in masked words all through a long document, with a patched and compiled encoder.

python -m examples.long_document [--model NAME] [--text FILE] [--length 4096]
"""

import argparse
import copy
import os
import pydoc_data.topics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForMaskedLM, AutoTokenizer

import lfattn
from examples.common import command, text
from lfattn.core.table import format_table

MASKED_SHARE = 0.15


class Reading(NamedTuple):
    guesses: Tensor  # the likeliest token at each masked position
    loss: float
    seconds: float


def say(message: str) -> None:
    print(message, flush=True)


def default_text() -> str:
    """The Python language reference, which comes with every Python."""
    topics = pydoc_data.topics.topics
    return " ".join(" ".join(topics[name] for name in ("types", *sorted(topics))).split())


def choose_masked(ids: Tensor, tokenizer: Any) -> Tensor:
    ordinary = ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
    candidates = ordinary.nonzero()[:, 0]
    order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(0))
    return candidates[order[: max(1, int(MASKED_SHARE * len(candidates)))]].sort().values


def read(model: Any, ids: Tensor, masked: Tensor, answers: Tensor) -> Reading:
    start = time.perf_counter()
    logits = model(input_ids=ids[None]).logits[0, masked]
    loss = torch.nn.functional.cross_entropy(logits, answers).item()
    return Reading(logits.argmax(1), loss, time.perf_counter() - start)


def with_full_attention(model: Any, length: int) -> Any:
    """The stock model, with its positions copied so that the text fits."""
    patched = lfattn.patch(copy.deepcopy(model), max_length=length)
    config = copy.deepcopy(patched.config)
    del config.lfattn
    stock = AutoModelForMaskedLM.from_config(config, attn_implementation=None)
    stock.load_state_dict(patched.state_dict())
    return stock.to(patched.device).eval()


def backend_used(events: Any) -> str:
    prefix = "lfattn::backend::"
    return ", ".join({e.name.removeprefix(prefix) for e in events if e.name.startswith(prefix)})


@torch.no_grad()
def run(name: str, document: str, length: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    say(f"Loading {name}. The first run downloads it.")
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model = AutoModelForMaskedLM.from_pretrained(name).to(device).eval()
    full = with_full_attention(model, length)
    lfattn.patch(model)
    say(f"\n{lfattn.describe(model)}\n")

    original = tokenizer(
        document, truncation=True, max_length=length, return_tensors="pt"
    ).input_ids[0]
    masked = choose_masked(original, tokenizer)
    if len(masked) == 0:
        raise ValueError("The text has no words to mask. Give a longer one.")
    ids = original.index_fill(0, masked, tokenizer.mask_token_id).to(device)
    task = (ids, masked.to(device), original[masked].to(device))

    say(f"Compiling for {len(ids)} tokens, {len(masked)} of them masked. This can take a minute.")
    compiled = torch.compile(model, fullgraph=True)
    read(compiled, *task)
    say("Compiling the same model with full attention, to compare.")
    full = torch.compile(full, fullgraph=True)
    read(full, *task)
    say("Timing both.\n")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours, theirs = read(compiled, *task), read(full, *task)
    backend = backend_used(profile.events())

    for index in torch.linspace(0, len(masked) - 1, 8).long().unique().tolist():
        at = int(masked[index])
        before = tokenizer.decode(original[max(at - 7, 1) : at])
        after = tokenizer.decode(original[at + 1 : at + 6])
        guess, truth = (tokenizer.decode(x).strip() for x in (ours.guesses[index], original[at]))
        verdict = "right" if guess == truth else f"was {truth!r}"
        say(" ".join(f"token {at}: {before} [{guess}] {after} ({verdict})".split()))

    rows = [["attention", "masked-word loss", "guessed right", "seconds"]]
    for label, reading in ((f"lfattn, backend {backend}", ours), ("full", theirs)):
        share = (reading.guesses == task[2]).float().mean().item()
        rows.append([label, f"{reading.loss:.2f}", f"{share:.0%}", f"{reading.seconds:.2f}"])
    say(f"\n{format_table(rows)}")
    say("\nFull attention's loss is high past the trained length: copied positions confuse it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="FacebookAI/roberta-base", help="a masked language model"
    )
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own reference)")
    parser.add_argument("--length", type=int, default=4096, help="how many tokens to read")
    text.declare(parser)
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler quiet
    transformers.logging.set_verbosity_error()
    with command.reporting_errors():
        path = options.text
        document = text.read_text(path, options.encoding) if path else default_text()
        run(options.model, document, options.length)


if __name__ == "__main__":
    main()
