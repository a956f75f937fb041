"""Does the fine-tuning page's code train the weights that its command does?"""

import shlex

import pytest
import torch
from safetensors.torch import load_file

from compile_tests.docs.test_manual import TEXTS, TUTORIAL, blocks
from compile_tests.support.recipes import WORDS
from compile_tests.support.tools import run_python
from examples import classification


@pytest.mark.sweep
def test_plain_trainer_trains_the_recipes_weights(tmp_path, monkeypatch):
    rows = [f"{f'{word} ' * (60 * at + 1)},{at % 2}\n" for at, word in enumerate(WORDS)]
    for name, part in (("train.csv", rows[:12]), ("test.csv", rows[12:])):
        (tmp_path / name).write_text("".join(["text,label\n", *part]))
    code = "import os, sys; os.chdir(sys.argv[1])\n" + "".join(blocks(TEXTS[TUTORIAL], "python"))
    assert run_python(code, tmp_path).splitlines()[-1].count("'score'") == 3

    (command,) = blocks(TEXTS[TUTORIAL], "sh")
    monkeypatch.chdir(tmp_path)
    classification.main(shlex.split(command.replace("\\\n", ""))[3:])
    found, expected = (load_file(f"{x}/model.safetensors") for x in ("classifier", "by-recipe"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
