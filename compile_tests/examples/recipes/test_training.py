"""Does training give the same weights when it is resumed, accumulated or shared?"""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoTokenizer,
    BertConfig,
)

import lfattn
from compile_tests.support.ranks import on_ranks
from compile_tests.support.recipes import last_log, on_task, run
from examples import classification


def test_resuming_is_exact_even_from_old_weight_names(files, tmp_path):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8}
    AutoModel.from_config(BertConfig(vocab_size=50265, **sizes)).save_pretrained(tmp_path / "bert")
    AutoTokenizer.from_pretrained(files / "model").save_pretrained(tmp_path / "bert")
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.clone()
        for name, x in load_file(tmp_path / "bert" / "model.safetensors").items()
    }
    save_file(weights, tmp_path / "bert" / "model.safetensors")
    task = [*on_task(files, "classification", tmp_path / "out", 6), "--save-steps", 3]
    task += ["--model", tmp_path / "bert", "--length", 64]
    run(classification, *task)
    whole = {k: x.clone() for k, x in load_file(tmp_path / "out" / "model.safetensors").items()}
    shutil.rmtree(tmp_path / "out" / "checkpoint-6")
    run(classification, *task, "--resume")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), whole)


def classify(*arguments):
    classification.main(list(arguments))


@pytest.mark.sweep
def test_two_processes_and_accumulation_train_as_one_batch_does(files, tmp_path):
    def task(out, *more):
        return [*on_task(files, "classification", tmp_path / out, 2), "--logging-steps", 1, *more]

    run(classification, *task("one", "--per-device-train-batch-size", 4))
    run(classification, *task("accumulated", "--gradient-accumulation-steps", 2))
    on_ranks(2, classify, *task("two"))
    expected = last_log(tmp_path / "one" / "checkpoint-2")
    for out in ("accumulated", "two"):
        found = last_log(tmp_path / out / "checkpoint-2")
        for name in ("loss", "grad_norm"):
            assert found[name] == pytest.approx(expected[name], rel=1e-3)
    assert lfattn.from_pretrained(tmp_path / "two").config.id2label == {
        0: "astronomy",
        1: "cooking",
    }
