"""Does the masked LM recipe learn, resume where it stopped, and fill in masks?"""

import math

import pytest
from transformers import (
    AutoModel,
)

import lfattn
from compile_tests.support.recipes import last_log, lines_of, run
from examples import masked_lm


def test_masked_lm_learns_and_resumes(files, tmp_path):
    common = ["--eval", files / "text", "--eval-tokens", 300, "--length", 130, "--window", 16]
    before = run(masked_lm, *common, "--model", files / "model")
    assert before == pytest.approx(math.log2(50265), abs=0.3)
    training = [*common, "--model", files / "model", "--train", files / "text", "--out", tmp_path]
    training += ["--max-steps", 12, "--save-steps", 8, "--learning-rate", 0.02]
    after = run(masked_lm, *training)
    assert after < before - 3
    assert run(masked_lm, *common, "--model", tmp_path) == pytest.approx(after)
    assert run(masked_lm, *common[:4], "--out", tmp_path, "--resume") == pytest.approx(after)
    with pytest.raises(ValueError, match="was started with --window 16"):
        run(masked_lm, *training, "--resume", "--window", 32)

    with pytest.raises(ValueError, match=r"not empty\. Add --resume"):
        run(masked_lm, *training)
    assert run(masked_lm, *training, "--resume") == after  # it has finished
    (tmp_path / "checkpoint-12" / "trainer_state.json").write_text("{")  # as if killed while saving
    (tmp_path / "checkpoint-12" / "model.safetensors").write_bytes(b"cut short")
    earlier = (tmp_path / "checkpoint-8" / "model.safetensors").stat().st_mtime_ns
    # Trainer fetches a batch ahead, so after resuming the random masks differ.
    assert run(masked_lm, *training, "--resume") == pytest.approx(after, abs=0.1)
    assert (tmp_path / "checkpoint-8" / "model.safetensors").stat().st_mtime_ns == earlier
    assert last_log(tmp_path / "checkpoint-12")["global_step"] == 12


def test_random_positions_replace_the_new_rows_only(files):
    model = lfattn.patch(AutoModel.from_pretrained(files / "model"), max_length=600)
    before = model.embeddings.position_embeddings.weight.clone()
    masked_lm.randomise_new_positions(model)
    changed = (model.embeddings.position_embeddings.weight != before).any(1)
    assert changed.nonzero()[:, 0].tolist() == list(range(514, 602))


@pytest.mark.sweep
def test_masks_are_filled_in_where_they_stand(tmp_path):
    filler = "The road runs north along the river, past farms and low hills. " * 50
    lines = ["The capital of France is <mask>.", filler, f"{filler}Thank you very <mask>!"]
    (tmp_path / "new").write_text("\r\n".join(lines), "utf-8-sig")
    options = ["--model", "distilbert/distilroberta-base", "--length", 600, "--predict"]
    evaluation = ["--eval", tmp_path / "new", "--eval-tokens", 50, "--eval-strategy", "steps"]
    run(masked_lm, *evaluation, *options, tmp_path / "new", tmp_path / "found")
    found = lines_of(tmp_path / "found")
    assert [(x["row"], x["text"]) for x in found] == [(0, "Paris"), (2, "much")]
    assert [lines[x["row"]][x["start"] : x["end"]] for x in found] == ["<mask>"] * 2
    assert 0.5 < found[1]["score"] <= 1
    (tmp_path / "new").write_text("The capital of France is [MASK].")
    with pytest.raises(ValueError, match="new has no <mask>"):
        run(masked_lm, *options, tmp_path / "new", tmp_path / "other")
