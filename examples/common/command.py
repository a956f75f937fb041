"""A recipe's command line: its own options, then any of Trainer's."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import HfArgumentParser, Trainer, TrainingArguments

import lfattn
from examples.common import text

_SAVED = "recipe.json"
_MAY_CHANGE = {"train", "eval", "predict", "out", "resume", "encoding"}
_MAY_CHANGE |= {"eval_tokens", "eval_characters"}
# These are remembered, but training ignores them.
_MAY_OVERRULE = {"longest_answer", "allow_no_answer", "best_chunk"}
# What a run had if it was started before there was that option.
_EARLIER = {"pooling": "first", "best_chunk": "lead"}
_RESULTS = ("answers.jsonl", "predictions.conll")  # which --eval writes to --out


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Other options go to TrainingArguments, such as --learning-rate and --max-steps.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--eval", type=Path, help="the file to evaluate on")
    about = "a file that needs no labels, and a new file for the predictions"
    parser.add_argument("--predict", type=Path, nargs=2, metavar=("IN", "OUT"), help=about)
    parser.add_argument("--train", type=Path, help="the file to train on; needs --out")
    parser.add_argument("--out", type=Path, help="a new folder for checkpoints and results")
    parser.add_argument("--resume", action="store_true", help="go on from --out's last checkpoint")
    text.declare(parser)
    return parser


def parse(
    parser: argparse.ArgumentParser, arguments: list[str] | None, batch: int = 1, **defaults: Any
) -> tuple[argparse.Namespace, TrainingArguments]:
    """`defaults` are for `TrainingArguments`."""
    options, rest = parser.parse_known_args(arguments)
    if (options.train or options.resume) and not options.out:
        parser.error("--train and --resume need --out, a folder for the checkpoints")
    if predict := options.predict:
        if predict[1].exists() or not (
            predict[1].parent.is_dir() or predict[1].parent == options.out
        ):
            raise ValueError(
                f"--predict can't make {predict[1]}. Name a new file, in a folder that exists."
            )
        if options.out and predict[1].resolve() in [options.out.resolve() / x for x in _RESULTS]:
            raise ValueError(f"--eval writes its results to {predict[1]}. Give --predict another.")
    elif not options.eval:
        parser.error("pass --eval, --predict, or both")
    if options.resume:
        options = _as_before(parser, arguments, options.out)
    trainer_parser = HfArgumentParser(TrainingArguments, usage=argparse.SUPPRESS)  # type: ignore[arg-type]
    trainer_parser.set_defaults(
        output_dir=str(options.out or "."),
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=20,
        save_steps=100,
        save_total_limit=2,
        disable_tqdm=False,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        learning_rate=3e-5,
        warmup_steps=0.1,
    )
    trainer_parser.set_defaults(**defaults)
    (training,) = trainer_parser.parse_args_into_dataclasses(rest, look_for_args_file=False)
    if options.out and not options.resume:
        if any(path.name != _SAVED for path in options.out.glob("*")):
            raise ValueError(f"{options.out} is not empty. Add --resume, or name a new folder.")
        with training.main_process_first(local=False):
            if training.process_index == 0:
                options.out.mkdir(parents=True, exist_ok=True)
                kept = {name: x for name, x in vars(options).items() if name not in _MAY_CHANGE}
                (options.out / _SAVED).write_text(json.dumps(kept))
    transformers.set_seed(training.seed)
    return options, training


def _as_before(
    parser: argparse.ArgumentParser, arguments: list[str] | None, out: Path
) -> argparse.Namespace:
    if not (out / _SAVED).exists():
        raise ValueError(f"{out} holds no run to resume. Leave --resume out to start one.")
    declared = parser.parse_known_args(arguments)[0]
    saved = {name: x for name, x in _EARLIER.items() if name in declared}
    saved |= json.loads((out / _SAVED).read_text())
    parser.set_defaults(**saved)
    options = parser.parse_known_args(arguments)[0]
    for name, value in saved.items():
        if getattr(options, name) != value and name not in _MAY_OVERRULE:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{out} was started with {flag} {value}. Leave {flag} out to resume.")
    return options


def row_of(index: int, name: str) -> dict[str, Any]:
    """The start of a prediction, by which to find its input."""
    return {"row": index} | ({"id": name} if name else {})


def write_predictions(trainer: Trainer, path: Path, lines: Sequence[dict[str, Any]]) -> None:
    if trainer.is_world_process_zero():
        with path.open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(x, ensure_ascii=False) + "\n" for x in lines)
        print(f"Wrote {len(lines)} predictions to {path}")


def take_checkpointing(training: TrainingArguments) -> bool:
    """Whether it was asked for. Trainer can switch it on in transformers' own models only."""
    asked = False
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        asked |= bool(getattr(training, name, False))
        setattr(training, name, False)
    return asked


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, lfattn.BackendError) as error:
        sys.exit(f"error: {error}")
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
