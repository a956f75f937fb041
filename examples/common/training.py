"""Runs a Trainer: to train from its last whole checkpoint, and to predict."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState


def train(trainer: Trainer) -> None:
    """Ends with the trained model in the output folder."""
    # Encoders take any keyword, so Trainer thinks that they divide their loss among the devices
    # and the accumulated steps themselves. They don't.
    trainer.model_accepts_loss_kwargs = False
    model: Any = trainer.model
    if hasattr(model, "save_pretrained"):
        # Or BERT's LayerNorms are saved under old names, which resuming passes over.
        model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
    step, checkpoint = last_checkpoint(Path(trainer.args.output_dir or "."))
    if checkpoint and 0 < trainer.args.max_steps <= step:
        trainer._load_from_checkpoint(checkpoint)  # `train` would take one step too many
    else:
        trainer.train(checkpoint)
        trainer.save_state()
    trainer.save_model()


def outputs(trainer: Trainer, rows: Any) -> Any:
    """In the order of `rows`, which Trainer would group by length if training did."""
    trainer.args.train_sampling_strategy = "sequential"
    return trainer.predict(rows).predictions


def last_checkpoint(folder: Path) -> tuple[int, str | None]:
    found = []
    # Trainer writes this file last, so a checkpoint that was cut short has none, or half of one.
    for path in folder.glob("checkpoint-*/trainer_state.json"):
        with contextlib.suppress(ValueError):
            found.append((TrainerState.load_from_json(str(path)).global_step, str(path.parent)))
    return max(found, default=(0, None))
