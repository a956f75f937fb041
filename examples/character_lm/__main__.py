"""Train a character-level language model in the Longformer paper's five phases.

python -m examples.character_lm --preset tiny --train train.txt --eval valid.txt --out chars
python -m examples.character_lm --out chars --resume --predict new.txt lines.jsonl
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from safetensors.torch import load_model
from torch import Tensor
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments

from examples.character_lm.model import START, CharacterModel
from examples.character_lm.presets import PRESETS, Preset
from examples.common import command
from examples.common.text import read_text
from examples.common.training import outputs, train

IGNORED = -100
MOST_WARMUP = 10_000


class Sequences(Dataset[dict[str, Tensor]]):
    """Slides over a text by `step`. Each byte is scored once, with all the context that fits."""

    def __init__(self, text: str, length: int, step: int) -> None:
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        self.ids = torch.cat([torch.tensor([START], dtype=torch.int16), data])
        self.length = min(length, len(data))
        self.ends = [0, *range(self.length, len(data), step), len(data)]

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        scored, end = self.ends[index], self.ends[index + 1]
        ids = self.ids[end - self.length : end + 1].long()
        is_new = torch.arange(end - self.length, end) >= scored
        return {"input_ids": ids[:-1], "labels": ids[1:].where(is_new, IGNORED)}


def batch_on_each_device(preset: Preset, training: TrainingArguments, phase: int) -> int:
    """The preset's is shared among devices and accumulated steps. The user's is for phase 1."""
    if asked := training.per_device_train_batch_size:
        return math.ceil(preset.batch[phase] * asked / preset.batch[0])
    return math.ceil(preset.batch[phase] / shares(training))


def shares(training: TrainingArguments) -> int:
    return int(training.world_size * max(training.n_gpu, 1) * training.gradient_accumulation_steps)


def run_phases(
    model: CharacterModel, text: str, base: TrainingArguments, steps: Sequence[int]
) -> None:
    preset = model.preset
    for model.phase, (count, length) in enumerate(zip(steps, preset.lengths, strict=True)):
        batch = batch_on_each_device(preset, base, model.phase)
        training = dataclasses.replace(
            base,
            output_dir=f"{base.output_dir}/phase-{model.phase + 1}",
            max_steps=count,
            per_device_train_batch_size=batch,
            learning_rate=base.learning_rate / 2**model.phase,
            warmup_steps=min(count // 10, MOST_WARMUP),
        )
        trainer = Trainer(model, training, train_dataset=Sequences(text, length, length))
        trainer.accelerator.print(
            f"Phase {model.phase + 1}: length {length}, rate {training.learning_rate:g}, "
            f"windows {preset.windows(model.phase)}, batch {batch * shares(base)}"
        )
        train(trainer)


def scored_lines(trainer: Trainer, text: str, preset: Preset) -> Iterator[dict[str, Any]]:
    """Each line's bits per character, its end included, given all the text before it."""
    rows = Sequences(text, preset.eval_length, preset.eval_step)
    found = torch.as_tensor(outputs(trainer, rows))
    nats = torch.cat([x[rows[at]["labels"] != IGNORED] for at, x in enumerate(found)])
    lines = re.findall(r".*\n|.+", text)
    parts = nats.split([len(line.encode()) for line in lines])
    for row, (line, own) in enumerate(zip(lines, parts, strict=True)):
        bits = float(own.sum()) / math.log(2) / len(line)
        yield {"row": row, "start": 0, "end": len(line.rstrip("\n")), "score": bits}


def main(arguments: list[str] | None = None) -> float | None:
    parser = command.parser_for(__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="tiny")
    parser.add_argument("--steps", type=int, nargs=5, help="in each phase (default: the preset's)")
    parser.add_argument("--eval-characters", type=int, help="evaluate on this many only")
    options, training = command.parse(
        parser,
        arguments,
        learning_rate=0.0,  # this and the batch size: the preset's
        lr_scheduler_type="constant_with_warmup",
        weight_decay=0.01,
        max_grad_norm=0.25,
        bf16=True,
        per_device_train_batch_size=0,
    )
    preset = PRESETS[options.preset]
    training.learning_rate = training.learning_rate or preset.learning_rate
    command.take_checkpointing(training)  # the model always does it
    if not (options.train or options.resume):
        parser.error("there is no model yet: pass --train, or --resume to evaluate --out's")
    if training.max_steps > 0 or min(options.steps or preset.steps) < 1:
        parser.error("each phase has its own number of steps, at least 1: set them with --steps")
    held_out = options.eval and read_text(options.eval, options.encoding)[: options.eval_characters]
    new = options.predict and read_text(options.predict[0], options.encoding)
    model = CharacterModel(preset)
    if options.train:
        text = read_text(options.train, options.encoding)
        run_phases(model, text, training, options.steps or preset.steps)
    else:
        model.phase = len(preset.steps) - 1
        load_model(model, options.out / f"phase-{len(preset.steps)}" / "model.safetensors")

    if new:
        trainer = Trainer(model, training)
        lines = list(scored_lines(trainer, new, preset))
        command.write_predictions(trainer, options.predict[1], lines)
    if not options.eval:
        return None
    trainer = Trainer(model, training, preprocess_logits_for_metrics=lambda nats, _: nats.sum(1))
    found = trainer.predict(Sequences(held_out, preset.eval_length, preset.eval_step))
    result = float(torch.as_tensor(found.predictions).sum()) / math.log(2) / len(held_out)
    trainer.accelerator.print(f"{result:.3f} bits per character, on {len(held_out)} characters")
    return result


if __name__ == "__main__":
    with command.reporting_errors():
        main()
