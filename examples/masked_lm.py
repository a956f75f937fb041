"""Evaluate a masked language model on a text file, and continue its pretraining on long blocks.

python -m examples.masked_lm --eval valid.txt [--train train.txt --out long-roberta]
python -m examples.masked_lm --model long-roberta --predict masked.txt words.jsonl
"""

import math
import re
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import (
    AutoModelForMaskedLM,
    DataCollatorForLanguageModeling,
    DataCollatorForTokenClassification,
    EvalPrediction,
    Trainer,
    TrainingArguments,
)

import lfattn
from examples.common import command, encoder
from examples.common.text import read_text
from examples.common.training import outputs, train

IGNORED = -100  # transformers' label for a token with no loss


def blocks(ids: list[int], tokenizer: Any, first: int, last: int) -> list[list[int]]:
    """Cut `ids` to the model's length, with `first` and `last` around each block."""
    size = tokenizer.model_max_length - 2
    return [[first, *ids[at : at + size], last] for at in range(0, len(ids), size)]


def tokenize(path: Path, encoding: str | None, tokenizer: Any) -> list[int]:
    ids: list[int] = tokenizer.encode(
        read_text(path, encoding), add_special_tokens=False, verbose=False
    )
    return ids


def masked_once(ids: list[int], tokenizer: Any, ends: list[int], seed: int) -> Dataset:
    """Masks before cutting, so that every length, and every evaluation, gets the same task."""
    torch.manual_seed(seed)
    masked = DataCollatorForLanguageModeling(tokenizer)([ids])  # 15%, of which 80/10/10
    if (masked["labels"] == IGNORED).all():
        raise ValueError(f"None of --eval's {len(ids)} tokens was masked. Give a longer text.")
    return Dataset.from_dict(
        {
            "input_ids": blocks(masked["input_ids"][0].tolist(), tokenizer, *ends),
            "labels": blocks(masked["labels"][0].tolist(), tokenizer, IGNORED, IGNORED),
        }
    )


def randomise_new_positions(model: Any) -> None:
    """The alternative to copying, which Table 5 of the Longformer paper shows to be ruinous."""
    table = model.base_model.embeddings.position_embeddings.weight
    if (length := lfattn.describe(model).max_length) is None:
        raise ValueError("--random-positions needs a model with a position table of its own.")
    new = length - model.config.lfattn["stock_length"]
    torch.nn.init.normal_(table.data[len(table) - new :], std=model.config.initializer_range)


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """One number for each block, since the logits of a whole file would not fit in memory."""
    losses = [
        torch.nn.functional.cross_entropy(x[y != IGNORED].float(), y[y != IGNORED], reduction="sum")
        for x, y in zip(logits, labels, strict=True)
    ]
    return torch.stack(losses)


def bits(found: EvalPrediction) -> dict[str, float]:
    count = int(torch.as_tensor(found.label_ids).ne(IGNORED).sum())
    return {"bits": float(torch.as_tensor(found.predictions).sum()) / count / math.log(2)}


def likeliest(logits: Tensor, labels: Tensor) -> Tensor:
    """Each position's best token and its probability, which do fit in memory."""
    best, tokens = logits.float().max(-1)
    return torch.stack([tokens, (best - logits.float().logsumexp(-1)).exp()], -1)


def masks_in(path: Path, encoding: str | None, mask: str) -> list[dict[str, Any]]:
    found = [
        {"row": row, "start": x.start(), "end": x.end()}
        for row, line in enumerate(read_text(path, encoding).split("\n"))
        for x in re.finditer(re.escape(mask), line)
    ]
    if not found:
        raise ValueError(f"{path} has no {mask}. Write that for each token to fill in.")
    return found


def fill(model: Any, training: TrainingArguments, tokenizer: Any, ids: list[int]) -> list[Any]:
    """A token and its probability for each mask, in order."""
    mask = tokenizer.mask_token_id
    rows = [x for x in blocks(ids, tokenizer, *tokenizer.encode("")) if mask in x]
    data = Dataset.from_dict({"input_ids": rows})
    trainer = Trainer(
        model,
        training,
        eval_dataset=data,  # which it insists on after --eval-strategy
        processing_class=tokenizer,
        preprocess_logits_for_metrics=likeliest,
    )
    found = outputs(trainer, data)
    return [
        {"text": tokenizer.decode([int(best)]).strip(), "score": score}
        for block, own in zip(rows, found.tolist(), strict=True)
        for token, (best, score) in zip(block, own, strict=False)  # `own` is padded
        if token == mask
    ]


def main(arguments: list[str] | None = None) -> float | None:
    parser = command.parser_for(__doc__)
    encoder.declare(parser, "FacebookAI/roberta-base")
    parser.add_argument("--eval-tokens", type=int, help="evaluate on this many only")
    parser.add_argument("--random-positions", action="store_true", help="in place of copied ones")
    options, training = command.parse(parser, arguments, weight_decay=0.01)
    if options.random_positions and (options.stock or options.positions == "shared"):
        parser.error("--random-positions can't go with --stock or shared ones: none are new")
    encoder.use_trained(options)
    model, tokenizer = encoder.load(
        options,
        AutoModelForMaskedLM,
        "none",
        needs_head=options.predict and not options.train,
        pretrains=True,
    )
    if options.random_positions and options.model != str(options.out):
        randomise_new_positions(model)
    ends = tokenizer.encode("")
    evaluation = None
    if options.eval:
        held_out = tokenize(options.eval, options.encoding, tokenizer)[: options.eval_tokens]
        evaluation = masked_once(held_out, tokenizer, ends, training.seed)
    if options.predict:
        new = tokenize(options.predict[0], options.encoding, tokenizer)
        places = masks_in(options.predict[0], options.encoding, tokenizer.mask_token)
    mask, pad = (
        kind(tokenizer)
        for kind in (DataCollatorForLanguageModeling, DataCollatorForTokenClassification)
    )
    trainer = Trainer(
        model,
        training,
        data_collator=lambda rows: (pad if "labels" in rows[0] else mask)(rows),
        eval_dataset=evaluation,
        processing_class=tokenizer,
        compute_metrics=bits,
        preprocess_logits_for_metrics=summed_loss,
    )
    if options.train:
        ids = tokenize(options.train, options.encoding, tokenizer)
        trainer.train_dataset = Dataset.from_dict({"input_ids": blocks(ids, tokenizer, *ends)})
        train(trainer)
    if options.predict:
        filled = zip(places, fill(model, training, tokenizer, new), strict=True)
        command.write_predictions(trainer, options.predict[1], [a | b for a, b in filled])
    if evaluation is None:
        return None
    result = trainer.evaluate()["eval_bits"]
    trainer.accelerator.print(
        f"{result:.3f} bits per masked token, on {len(held_out)} tokens in {len(evaluation)} "
        f"blocks of up to {tokenizer.model_max_length}"
    )
    return result


if __name__ == "__main__":
    with command.reporting_errors():
        main()
