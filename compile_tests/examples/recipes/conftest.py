import random

import pytest
import torch
from transformers import (
    AutoModel,
    AutoTokenizer,
    RobertaConfig,
)

from compile_tests.support.recipes import WORDS
from examples import make_task


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A tiny encoder that was never trained, a text, and tasks made from it."""
    folder = tmp_path_factory.mktemp("recipes")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = RobertaConfig(num_hidden_layers=1, max_position_embeddings=514, **sizes)
    AutoModel.from_config(config).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder / "model")
    words = random.Random(0).choices([*WORDS, "."], k=5000)
    (folder / "text").write_text(" ".join(words))
    for task in make_task.TASKS:
        for seed, (part, count) in enumerate((("train", 256), ("eval", 60))):
            out, options = folder / f"{task}-{part}", ["--count", count, "--seed", seed]
            make_task.main(list(map(str, [task, folder / "text", out, *options, "--words", 560])))
    return folder
