"""Two-way decoders, speech, images and series, beyond what the census examines."""

import copy
import json
import pickle

import numpy
import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoModelForCTC

import lfattn
from compile_tests.models import sweep, sweep_media
from compile_tests.support.models import tiny, tiny_config, tokens

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def refusal(model, **options):
    before = [type(x) for x in model.modules()]
    with pytest.raises(lfattn.UnsupportedModelError) as caught:
        lfattn.patch(model, **options)
    assert [type(x) for x in model.modules()] == before
    return str(caught.value)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_two_way_decoder_keeps_no_cache(model_type):
    stock, inputs = tiny(model_type), tokens()
    assert len(stock(**inputs)) == 2
    assert len(lfattn.patch(stock)(**inputs, use_cache=True)) == 1


def test_a_window_too_wide_for_the_trial_is_still_stocks():
    stock, inputs = tiny("qwen2", sliding_window=30, max_position_embeddings=90), tokens(90)
    model = lfattn.patch(copy.deepcopy(stock))
    assert [x.window for x in lfattn.describe(model).layers] == [(30, 30), (45, 45)]
    assert_close(model(**inputs)[0][0], stock(**inputs)[0][0], **CLOSE)
    assert model.config.sliding_window == 30

    stock.config.layer_types.reverse()
    for layer in stock.layers:  # now at odds with the masks, which go by the place in the stack
        layer.self_attn.layer_idx = 1 - layer.self_attn.layer_idx
    assert "with its sliding_window, a patched copy differs" in refusal(stock)


@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma4_text"])
def test_a_two_way_gemmas_window_survives_each_save(model_type, tmp_path):
    model, inputs = lfattn.patch(tiny(model_type, sliding_window=40)), tokens(90)
    model.save_pretrained(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    again = lfattn.from_pretrained(tmp_path)
    assert again.config.sliding_window == model.config.sliding_window >= 20
    assert_close(again(**inputs)[0], model(**inputs)[0], **CLOSE)


def test_a_two_way_gemmas_window_survives_within_another_model(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text", sliding_window=40),
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3Model(config)
    lfattn.patch(model.language_model)
    model.save_pretrained(tmp_path)
    again = transformers.AutoModel.from_pretrained(tmp_path)
    assert lfattn.describe(again.language_model) == lfattn.describe(model.language_model)


def test_a_causal_model_is_refused():
    assert "marked causal" in refusal(tiny("llama", is_causal=True))
    # The flag alone leaves Gemma 2's mask causal.
    half = tiny("gemma2", is_causal=True, use_bidirectional_attention=True)
    assert "mask is causal. If it is meant to look both ways, set is_causal=False" in refusal(half)

    model = lfattn.patch(tiny("llama"))
    model.config.is_causal = True
    with pytest.raises(ValueError, match="its mask is causal"):
        model(**tokens())


def test_a_bias_that_is_still_zero_is_refused():
    model = tiny("beit", use_relative_position_bias=True)
    for name, weight in model.named_parameters():
        if "relative_position" in name:
            weight.detach().zero_()
    assert "a bias of its own for every pair" in refusal(model, window=4)


def test_attention_across_channels_is_refused():
    assert "sequences of different lengths" in refusal(tiny("patchtst", channel_attention=True))


def test_example_is_asked_for_and_tried():
    model, example = tiny("siglip2_vision_model"), sweep_media.EXAMPLES["siglip2_vision_model"]()
    assert "Pass example=" in refusal(model)
    assert "the stock model failed" in refusal(model, example={"pixel_values": torch.ones(3)})
    with pytest.raises(TypeError, match="example must map"):
        lfattn.patch(model, example=example["pixel_values"])
    given, state = copy.deepcopy(example), torch.get_rng_state()
    assert lfattn.describe(lfattn.patch(model, example=given)).patched
    assert_close((given, torch.get_rng_state()), (example, state))


def test_padding_and_masked_patches_are_no_class_tokens():
    real = (torch.arange(16_000) < 9_000).long()[None]
    example = {"input_values": torch.randn(1, 16_000), "attention_mask": real}
    hubert = lfattn.patch(tiny("hubert"), window=4, example=example)
    masked = {"do_mask_input": True, "mask_type": "forecast", "num_forecast_mask_patches": [5]}
    series = lfattn.patch(tiny("patchtst", **masked), window=4)
    assert [x.config.lfattn["class_tokens"] for x in (hubert, series)] == [[0, 0], [1, 0]]


def test_an_example_or_autocast_changes_no_setting():
    example = {"attention_mask": torch.ones(1, 8), "pixel_values": torch.randn(1, 3, 8, 8)}
    with torch.autocast("cpu"):
        entry = lfattn.patch(tiny("dinov2_with_registers"), example=example).config.lfattn
    assert (entry["class_tokens"], entry["window"]) == ([4, 0], None)
    assert "no weights yet" in refusal(tiny("dinov2").to("meta"))


@pytest.mark.parametrize("model_type, size", [("whisper", 40), ("patchtst", 41)])
def test_a_fixed_input_takes_no_larger_max_length(model_type, size):
    model = tiny(model_type)
    assert f"inputs of one size, which make {size} tokens" in refusal(model, max_length=120)
    assert "any length" not in str(lfattn.describe(lfattn.patch(model)))


def test_only_text_has_a_question():
    with pytest.raises(ValueError, match="'question' is for text"):
        lfattn.patch(tiny("hubert"), global_tokens="question")
    assert "no global tokens" in refusal(tiny("parakeet_encoder"), global_tokens="first")
    assert "models that read text alone" in refusal(tiny("dinov2"), global_projections=True)


def test_a_mask_over_pairs_of_frames_raises():
    model = lfattn.patch(tiny("qwen2_audio_encoder"), window=4)
    with pytest.raises(ValueError, match="mask over pairs of tokens"):
        model(torch.randn(1, 128, 80), attention_mask=torch.ones(1, 1, 40, 40).tril().log())


def test_a_masked_autoencoders_decoder_stays_stock(tmp_path):
    small = {
        "decoder_hidden_size": 32,
        "decoder_num_hidden_layers": 1,
        "decoder_num_attention_heads": 4,
    }
    model = tiny("videomae", transformers.AutoModelForPreTraining, **small)
    assert len(lfattn.describe(lfattn.patch(model, window=4)).layers) == 2
    model.save_pretrained(tmp_path)
    inputs = torch.randn(1, 2, 3, 24, 24), torch.arange(36)[None] % 2 == 0
    assert_close(lfattn.from_pretrained(tmp_path)(*inputs).logits, model(*inputs).logits)


def recordings(model_type, lengths):
    """Padded to the longest. `lengths` count frames, about."""
    name, step, width = {
        "parakeet_ctc": ("input_features", 8, [80]),
        "wav2vec2-bert": ("input_features", 1, [160]),
    }.get(model_type, ("input_values", 320, []))
    real = torch.arange(max(lengths) * step) < torch.tensor(lengths)[:, None] * step
    return {name: torch.randn(*real.shape, *width), "attention_mask": real.long()}


SPEECH = ["hubert", "wavlm", "wav2vec2-bert", "wav2vec2-conformer", "parakeet_ctc"]


def recogniser(model_type):
    """With no dropout, whose masks in attention would differ from ours."""
    rates = {x: 0.0 for x in tiny_config(model_type).to_dict() if "dropout" in x}
    if model_type == "parakeet_ctc":
        rates = {x: 0.0 for x in tiny_config("parakeet_encoder").to_dict() if "dropout" in x}
        rates = {"encoder_config": tiny_config("parakeet_encoder", **rates)}
    return tiny(model_type, AutoModelForCTC, vocab_size=100, **rates)


@pytest.mark.parametrize("model_type", SPEECH)
def test_a_short_recording_beside_a_long_one_gets_stocks_output(model_type):
    stock, inputs = recogniser(model_type), recordings(model_type, [21, 150])
    model = lfattn.patch(copy.deepcopy(stock), trained_length=24)
    with torch.no_grad():
        expected = stock(**inputs).logits
        with sweep.NoSquares(expected.shape[1]):
            found = model(**inputs).logits
    assert_close(found[0, :20], expected[0, :20], **CLOSE)
    assert not torch.allclose(found[1], expected[1], atol=0.01)


@pytest.mark.parametrize("model_type", SPEECH)
def test_ctc_training_on_a_padded_batch(model_type):
    stock, inputs = recogniser(model_type), recordings(model_type, [30, 21])
    model = lfattn.patch(copy.deepcopy(stock), window=64)
    if "input_features" in inputs:  # the others have a weight norm, which can't be pickled
        model = pickle.loads(pickle.dumps(model))
    results, labels = [], torch.randint(7, 30, (2, 5))
    for each in (model, stock):
        numpy.random.seed(0)
        loss = each.train()(**copy.deepcopy(inputs), labels=labels).loss
        grads = torch.autograd.grad(loss, list(each.parameters()), materialize_grads=True)
        results.append((loss.detach(), torch.cat([x.flatten() for x in grads])))
    assert sweep.distance(*results) < 1e-4


@pytest.mark.parametrize("options", [{"dilation": 2}, {"block": 4}, {"window": (1, 5)}])
def test_a_bias_by_offset_reaches_as_far_as_the_pattern(options):
    """Asking for the weights works the bias out for every offset."""
    model = lfattn.patch(tiny("parakeet_encoder"), **{"window": 4} | options)
    inputs = recordings("parakeet_ctc", [37, 30])
    found, expected = model(**inputs), model(**inputs, output_attentions=True)
    assert_close(found.last_hidden_state, expected.last_hidden_state, **CLOSE)
    assert found.attention_mask.sum(1).tolist() == [37, 30]


@pytest.mark.sweep
# In older releases of transformers, the stock code of the last two breaks the graph.
@pytest.mark.parametrize(
    "model_type", ["parakeet_ctc", *["hubert", "wavlm"] * (not sweep.IS_OLDER)]
)
@torch.no_grad()
def test_one_graph_serves_recordings_of_any_length(model_type):
    model = lfattn.patch(recogniser(model_type), window=8)
    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend="eager")
    for stance, lengths in (("default", [41, 30]), ("fail_on_recompile", [57, 20])):
        inputs = recordings(model_type, lengths)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(**inputs).logits, model(**inputs).logits, **CLOSE)


def test_wavlms_buckets_at_their_real_size():
    stock = tiny("wavlm", num_buckets=320, max_bucket_distance=800, num_hidden_layers=1)
    inputs = recordings("wavlm", [900])
    with torch.no_grad():
        assert_close(lfattn.patch(copy.deepcopy(stock))(**inputs)[0], stock(**inputs)[0], **CLOSE)


def test_the_speech_recognition_pipeline(tmp_path):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
    (tmp_path / "vocab.json").write_text(json.dumps({x: at for at, x in enumerate(letters)}))
    stock = tiny("hubert", AutoModelForCTC, vocab_size=len(letters))
    parts = {
        "tokenizer": transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"),
        "feature_extractor": transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True),
    }
    sounds = [torch.randn(length).numpy() for length in (16_000, 11_000)]

    def texts(model):
        pipeline = transformers.pipeline("automatic-speech-recognition", model, **parts)
        return [x["text"] for x in pipeline(sounds, batch_size=2)]

    expected = texts(stock)
    assert texts(lfattn.patch(stock)) == expected
    assert texts(lfattn.patch(stock, window=2)) != expected


def page(length):
    boxes = torch.randint(300, (2, length, 2, 2)).sort(2).values.flatten(2)
    return tokens(length) | {"bbox": boxes, "pixel_values": torch.randn(2, 3, 8, 8)}


def test_layoutlmv3_makes_an_images_patches_global():
    stock, inputs = tiny("layoutlmv3", implementation="eager"), page(37)
    real = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1).bool()
    is_global = torch.nn.functional.pad(sweep.ends(inputs["attention_mask"]), (0, 5), value=True)
    found = sweep.outcome(lfattn.patch(copy.deepcopy(stock), window=4, max_length=1), inputs, real)
    with sweep.MaskedSoftmax(sweep.pair_mask(real, 2, is_global), [True]):
        assert sweep.distance(found, sweep.outcome(stock, inputs, real)) < 1e-4


def test_layoutlmv3_reads_a_short_page_as_stock_beside_a_long_one():
    stock, inputs = tiny("layoutlmv3"), page(150)
    inputs["attention_mask"][1, 30:] = 0
    short = {name: x[1:] if x.dim() == 4 else x[1:, :30] for name, x in inputs.items()}
    expected = stock(**short)[0][0]
    model = lfattn.patch(stock)
    assert_close(model(**short)[0][0], expected, **CLOSE)
    found = model(**inputs)[0][1]
    assert_close(torch.cat([found[:30], found[150:]]), expected, **CLOSE)
    with pytest.raises(ValueError, match="can't share one image"):
        model(**inputs, seq_idx=torch.arange(150).expand(2, 150) // 50)
    with pytest.raises(ValueError, match="balance is for"):
        lfattn.patch(model, balance=True)
    with pytest.warns(UserWarning, match="overlap=0, since an image's patches"):
        lfattn.patch(model, trained_length=32)
