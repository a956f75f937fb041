"""On a long recording, do the convolutions run in slices, with the same outputs?"""

import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoModelForCTC

import lfattn
from benchmarks.memory import peak_of
from compile_tests.support.models import tiny

TYPES = """wav2vec2 data2vec-audio hubert omniasr_ctc sew sew-d unispeech unispeech-sat
    wav2vec2-conformer wavlm parakeet_ctc"""
WIDE = {"conv_dim": (48,) * 7}


def recording(model_type):
    """Two of 40 seconds or more. The second is padded, and off centre."""
    name, shape = "input_values", (2, 650_003)
    if model_type == "parakeet_ctc":
        name, shape = "input_features", (2, 16_005, 80)
    real = torch.arange(shape[1]) < torch.tensor([[shape[1]], [shape[1] // 2]])
    values = torch.randn(shape)
    values[1] += torch.linspace(0, 3, values[1].numel()).view_as(values[1])
    if model_type == "omniasr_ctc":
        return {name: values[:, None], "padding_mask": real.long()}
    return {name: values, "attention_mask": real.long()}


def patched(model_type, **changes):
    if model_type == "wav2vec2-conformer":
        changes["vocab_size"] = 32
    return lfattn.patch(tiny(model_type, AutoModelForCTC, **changes), window=8)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("model_type", [x for x in TYPES.split() if x in CONFIG_MAPPING])
def test_slices_give_the_same_outputs(model_type):
    model, inputs, lengths = patched(model_type), recording(model_type), []

    class Convolutions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.conv1d, torch.conv2d):
                lengths.append(args[0].shape[2])
            return function(*args, **kwargs or {})

    whole = model(**inputs).logits  # with gradients, so in one piece
    with torch.no_grad(), Convolutions():
        found = model(**inputs).logits
    assert max(lengths) < list(inputs.values())[1].shape[1] / 4
    assert_close(found, whole, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_memory_follows_the_frames_and_not_the_samples():
    model, samples = patched("wav2vec2", **WIDE), torch.randn(1, 16_000 * 120)
    first_convolution = samples.nbytes // 5 * 48
    assert peak_of(lambda: model(samples), "cpu") < first_convolution / 4


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("model_type", ["wavlm", "wav2vec2-conformer"])
def test_a_position_bias_is_held_for_one_head_at_a_time(model_type):
    strides = {"conv_stride": (2,) + (1,) * 6, "num_attention_heads": 8, "num_hidden_layers": 1}
    buckets = {"num_buckets": 256, "max_bucket_distance": 800} if model_type == "wavlm" else {}
    model, samples = patched(model_type, **strides, **buckets), torch.randn(1, 18_000)
    lfattn.patch(model, window=128, dilation=[1, 2] * 4)
    whole = model(samples).logits  # with gradients, so all heads at once
    with torch.no_grad():
        assert_close(model(samples).logits, whole, atol=1e-4, rtol=1e-4)
        assert peak_of(lambda: model(samples), "cpu") < whole.shape[1] * 8 * 256 * 4 / 2


@torch.no_grad()
def test_a_hook_sees_the_whole_recording():
    model, seen = patched("wav2vec2"), []
    layer = model.wav2vec2.feature_extractor.conv_layers[0]
    layer.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape[2]))
    model(torch.randn(1, 650_000))
    assert seen == [650_000]


@torch.no_grad()
def test_a_pickle_keeps_the_slices_and_unpatch_ends_them():
    model, samples = patched("wav2vec2", **WIDE), torch.randn(1, 16_000 * 60)
    part = pickle.loads(pickle.dumps(model.wav2vec2.feature_extractor))
    stock = lfattn.unpatch(model).wav2vec2.feature_extractor
    assert peak_of(lambda: part(samples), "cpu") < peak_of(lambda: stock(samples), "cpu") / 4
