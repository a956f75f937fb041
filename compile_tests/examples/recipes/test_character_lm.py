"""Does the character LM go through the paper's phases, and score each byte once?"""

import shutil
import types

import pytest
import torch
from safetensors.torch import load_file

from compile_tests.support.recipes import lines_of, run
from examples.character_lm import __main__ as character_lm
from examples.character_lm.model import CharacterModel
from examples.character_lm.presets import PRESETS, Preset

MINUTE = Preset(
    6, 2, 16, 0.1, (16, 32, 64, 128, 180), 0.02, (20, 3, 3, 3, 3), (4, 4, 2, 1, 1), 200, 70
)


def test_character_lm_goes_through_five_phases(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(PRESETS, "tiny", MINUTE)
    common = ["--eval", files / "text", "--eval-characters", 500, "--out", tmp_path]
    found = run(character_lm, *common, "--train", files / "text")
    assert found < 4  # of the 8 that a guess takes
    printed = capsys.readouterr().out
    assert "Phase 1: length 16, rate 0.02, windows [32, 56, 97, 169, 294, 512], batch 4" in printed
    assert (
        "Phase 5: length 180, rate 0.00125, windows [512, 896, 1552, 2704, 4704, 8192]" in printed
    )
    assert run(character_lm, *common, "--resume") == found

    new, lines = tmp_path / "new", ["one two small\n", "\n", "Zéé QXJ\n", "large water " * 40]
    new.write_text("".join(lines), "utf-8", newline="\r\n")
    predict = ["--out", tmp_path, "--resume", "--predict", new]
    assert run(character_lm, *predict, tmp_path / "alone") is None
    mean = run(character_lm, *predict, tmp_path / "found", "--eval", new)
    scored = lines_of(tmp_path / "found")
    assert [(x["row"], x["end"]) for x in scored] == [(0, 13), (1, 0), (2, 7), (3, 480)]
    assert scored[2]["score"] > 2 * scored[3]["score"]
    bits = sum(x["score"] * len(lines[x["row"]]) for x in scored)
    assert bits == pytest.approx(mean * len("".join(lines)))

    whole = load_file(tmp_path / "phase-5" / "model.safetensors")
    for phase in (4, 5):
        shutil.rmtree(tmp_path / f"phase-{phase}")
    run(character_lm, *common, "--train", files / "text", "--resume")
    torch.testing.assert_close(load_file(tmp_path / "phase-5" / "model.safetensors"), whole)


def test_sliding_evaluation_scores_each_byte_once_without_seeing_it():
    text = "déjà vu, " * 11
    rows = list(map(character_lm.Sequences(text, 40, 15).__getitem__, range(7)))
    assert bytes(torch.cat([x["labels"][x["labels"] >= 0] for x in rows]).tolist()) == text.encode()
    model, ids, labels = CharacterModel(MINUTE).eval(), *(x[None] for x in rows[0].values())
    first_half = labels.where(torch.arange(40) < 20, -100)
    other_future = ids.where(torch.arange(40) < 20, 0)
    assert torch.equal(model(ids, first_half)["nats"], model(other_future, first_half)["nats"])


@pytest.mark.parametrize("name, millions, part", [("small", 38, 2), ("large", 95, 5)])
def test_the_papers_presets(name, millions, part):
    preset = PRESETS[name]
    with torch.device("meta"):
        assert round(sum(x.numel() for x in CharacterModel(preset).parameters()) / 1e6) == millions
    steps = [1] * (3 * part) + [2] * part + [3] * part + [4] * part
    assert [preset.dilation(i) for i in range(preset.layers)] == [[1] * 6 + [x] * 2 for x in steps]
    assert preset.windows(0)[:: preset.layers - 1] == [32, 512]
    assert preset.lengths == (2048, 4096, 8192, 16384, 23040)


@pytest.mark.parametrize(
    "devices, accumulated, asked, expected",
    [
        (1, 1, 0, [32, 32, 16, 16, 16]),
        (4, 1, 0, [8, 8, 4, 4, 4]),
        (2, 8, 0, [2, 2, 1, 1, 1]),
        (4, 2, 6, [6, 6, 3, 3, 3]),
    ],
)
def test_the_papers_batches_are_over_all_devices(devices, accumulated, asked, expected):
    training = types.SimpleNamespace(
        world_size=devices,
        n_gpu=1,
        gradient_accumulation_steps=accumulated,
        per_device_train_batch_size=asked,
    )
    for preset in (PRESETS["small"], PRESETS["large"]):
        found = [character_lm.batch_on_each_device(preset, training, x) for x in range(5)]
        assert found == expected
