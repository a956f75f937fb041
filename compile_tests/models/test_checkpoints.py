"""Does a checkpoint of each released format still load, and a damaged one fail clearly?

Never regenerate a folder in `checkpoints`: users have files like it. Add one for each new format.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertModel

import lfattn
from lfattn.tools import cli

FOLDER = Path(__file__).parent / "checkpoints"


@pytest.mark.parametrize("folder", sorted(FOLDER.glob("format-*")), ids=lambda x: x.name)
def test_every_format_loads_whole(folder):
    model, report = lfattn.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    expected = load_file(folder / "expected.safetensors")
    found = model(expected["input_ids"], output_hidden_states=True)
    torch.testing.assert_close(found.hidden_states[-1], expected["hidden"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found.logits, expected["logits"], atol=1e-4, rtol=1e-4)


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(FOLDER / "format-1", tmp_path / "copy")


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format_version": 99}, "has format 99, and this release reads up to 4. Upgrade"),
        ({"format_version": "1"}, "damaged: format_version is '1'"),
        ({"format_version": True}, "damaged: format_version is True"),
        ({"windw": 4}, "damaged: 'windw' is unknown"),
        ({"window": 5}, "damaged: window must be even"),
        ({"window": "4"}, "damaged: window must hold Python ints"),
        ({"window": None}, "damaged: window is null"),
        ({"dilation": [1, 2]}, "damaged: dilation has 2 entries"),
        ({"layers": []}, "damaged: layers must map"),
        ({"layers": {"9": {}}}, "damaged: layers names layer 9"),
        ({"global_tokens": None}, "damaged: global_tokens is None"),
        ({"global_projections": False}, r"damaged: global_projections is False.*have .*_global"),
        ({"max_length": 80}, "asks for max_length=80, but the model has 40"),
        ({"stock_length": None}, "damaged: stock_length is None"),
    ],
)
def test_a_changed_setting(copied, change, message):
    edit(copied, lambda config: config["lfattn"].update(change))
    with pytest.raises(ValueError, match=message):
        lfattn.from_pretrained(copied)


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config.pop("lfattn"),
        lambda config: config["lfattn"].pop("block"),
        *(lambda config, x=x: config.update(lfattn=x) for x in (None, {}, [], "on")),
    ],
)
def test_a_lost_entry(copied, change):
    edit(copied, change)
    with pytest.raises(ValueError, match=r'"lfattn" entry in config\.json is damaged.*Restore'):
        lfattn.from_pretrained(copied)


def test_lost_global_weights(copied):
    weights = load_file(copied / "model.safetensors")
    save_file({k: x for k, x in weights.items() if "_global" not in k}, copied / "other")
    (copied / "other").replace(copied / "model.safetensors")
    with pytest.raises(ValueError, match="global_projections is True, but the weights lack"):
        lfattn.from_pretrained(copied)


def test_the_callers_mistakes_are_not_blamed_on_the_checkpoint(copied, tmp_path):
    with pytest.raises(ValueError, match="BertModel is for 'bert' models"):
        lfattn.from_pretrained(copied, model_class=BertModel)
    with pytest.raises(TypeError, match="model_class must be a class"):
        lfattn.from_pretrained(copied, model_class="AutoModel")
    with pytest.raises(FileNotFoundError, match=r"no folder \./mistyped"):
        lfattn.from_pretrained("./mistyped")
    with pytest.raises(SystemExit, match="holds no tokenizer files"):
        cli.main(["convert", str(copied), str(tmp_path / "out")])
