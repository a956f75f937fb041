"""Does the name work wherever transformers takes one, and beside `patch`? With real weights too."""

import copy
import pickle
import re

import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoTokenizer,
    MistralForCausalLM,
    pipeline,
)

import lfattn
from compile_tests.support.models import saved, tiny, tokens, words
from compile_tests.support.tools import long_text, run_python
from compile_tests.support.windowed import LONG, both, op_calls

OURS = {"attn_implementation": "lfattn"}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("imports", ["lfattn, transformers", "transformers.modeling_utils, lfattn"])
@pytest.mark.sweep_after_first
def test_importing_lfattn_is_enough_and_the_variable_picks_the_kernel(imports, tmp_path):
    both("mistral")[1].save_pretrained(tmp_path)
    code = f"""
        import sys, torch, {imports}
        from compile_tests.support.tools import backends_used
        model = transformers.AutoModel.from_pretrained(sys.argv[1], attn_implementation="lfattn")
        with backends_used() as used:
            model(torch.ones(1, 600, dtype=torch.long))
        print(*used)
    """
    assert run_python(code, tmp_path, LFATTN_BACKEND="loop") == "loop loop"


def test_what_it_saves_is_stock(tmp_path):
    for name, model in zip(("ours", "eager"), both("gemma3_text"), strict=True):
        model.save_pretrained(tmp_path / name)
    files = [{x.name: x.read_bytes() for x in folder.iterdir()} for folder in tmp_path.iterdir()]
    assert files[0] == files[1]


def test_switching_copying_and_pickling():
    model, ids = both("gemma2")[1], tokens(LONG)["input_ids"]
    expected = model(ids)[0]
    model.set_attn_implementation("lfattn")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with op_calls() as calls:
            assert_close(each(ids)[0], expected, **CLOSE)
        assert calls
    model.set_attn_implementation("eager")
    assert torch.equal(model(ids)[0], expected)


def test_one_part_of_a_composite_model(tmp_path):
    eager, ids = both("gemma3")[1], tokens(LONG)["input_ids"]
    eager.save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, attn_implementation={"text_config": "lfattn"})
    with op_calls() as calls:
        assert_close(model(ids)[0], eager(ids)[0], **CLOSE)
    assert calls
    assert lfattn.describe(model).backend_layers[0].on_op


def test_a_pipeline_and_a_sentence_model(tmp_path):
    folder, text = saved(both("modernbert")[1], tmp_path), words(LONG)
    for build, run in (
        (lambda **x: pipeline("feature-extraction", folder, **x), lambda x: x(text)),
        (lambda **x: SentenceTransformer(folder, **x), lambda x: x.encode(text)),
    ):
        ours = build(model_kwargs=dict(OURS))
        with op_calls() as calls:
            assert_close(torch.tensor(run(ours)), torch.tensor(run(build())), **CLOSE)
        assert calls
        assert lfattn.describe(ours).layers[1].window == (4, 4)


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "bart", "t5gemma", "vit"])
def test_patching_a_model_that_uses_it(model_type, tmp_path):
    inputs = {"pixel_values": torch.randn(2, 3, 24, 24)} if model_type == "vit" else tokens(60)
    if model_type in ("bart", "t5gemma"):
        inputs["decoder_input_ids"] = tokens(40)["input_ids"]
    ours, stock = (tiny(model_type, implementation=name) for name in ("lfattn", "eager"))
    before = ours(**inputs)[0]
    expected = lfattn.patch(stock, window=4)(**inputs)[0]
    assert_close(lfattn.patch(ours, window=4)(**inputs)[0], expected, **CLOSE)

    ours.save_pretrained(tmp_path)
    assert lfattn.describe(AutoModel.from_pretrained(tmp_path)).patched
    # Not by default, where transformers 5.10 gives T5Gemma's decoder SDPA, and so drops its cap.
    for options in ({"attn_implementation": "eager"}, OURS):
        loaded = AutoModel.from_pretrained(tmp_path, **options)
        assert lfattn.describe(loaded).patched
        assert_close(loaded(**inputs)[0], expected, **CLOSE)
    assert torch.equal(lfattn.unpatch(ours)(**inputs)[0], before)


def test_patch_points_a_decoder_here():
    with pytest.raises(lfattn.UnsupportedModelError, match='attn_implementation="lfattn"'):
        lfattn.patch(both("mistral")[1])


@pytest.mark.parametrize(
    "model_type", ["mistral", "gemma3_text", "gpt_oss", "llama4_text", "t5gemma2", "llama", "doge"]
)
def test_describe_says_what_a_long_input_runs_on(model_type):
    model = both(model_type)[0].train()
    state = torch.get_rng_state()
    layers = lfattn.describe(model).backend_layers
    assert model.training
    assert torch.equal(state, torch.get_rng_state())

    inputs = {"input_ids": tokens(1100)["input_ids"]}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with op_calls() as calls:
        model(**inputs)
    ran = [None if x.pattern.left > 1100 else x.pattern[:2] for x in calls]
    assert layers
    assert ran == [layer.window for layer in layers if layer.on_op]


def test_describe_prints_a_table():
    kinds = ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"]
    model = both("gemma2", num_hidden_layers=4, layer_types=kinds)[0]
    assert re.search(r"self_attn +\| 0-1, 3 +\| -7 to \+0 +\| yes", str(lfattn.describe(model)))
    assert "No layer runs on the op" in str(lfattn.describe(both("llama")[0]))


def real_batch(name, length):
    tokenizer, text = AutoTokenizer.from_pretrained(name), long_text()[:20_000]
    tokenizer.padding_side = "left" if "SmolLM" in name else "right"
    options = {"max_length": length, "truncation": True, "padding": True, "return_tensors": "pt"}
    return tokenizer([text, text[:1500]], **options)


@pytest.mark.sweep
@torch.no_grad()
def test_real_modernbert():
    name = "answerdotai/ModernBERT-base"
    model, inputs = AutoModel.from_pretrained(name), real_batch(name, 1100)
    real = inputs.attention_mask == 1
    expected = model(**inputs)[0][real]
    model.set_attn_implementation("lfattn")
    with op_calls() as calls:
        found = model(**inputs)[0][real]
    assert [x.pattern[:2] == (64, 64) for x in calls] == [at % 3 != 0 for at in range(22)]
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.sweep
def test_a_real_decoder_that_is_given_a_window():
    """SmolLM2's weights fit Mistral's class. It was not trained with a window."""
    name, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"dtype": torch.float32}
    model = MistralForCausalLM.from_pretrained(name, sliding_window=256, **options)
    inputs = real_batch(name, 700)

    def logits():
        how = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(**inputs, max_new_tokens=4, **how).logits)

    expected = logits()
    model.set_attn_implementation("lfattn")
    with op_calls() as calls:
        found = logits()
    assert [x.pattern[:2] for x in calls] == [(255, 0)] * 30
    assert (found - expected).norm() < 1e-4 * expected.norm()
