"""Does a pickle name nothing of ours that could move, and work wherever a stock model's does?"""

import io
import pickle

import peft
import pytest
import torch
from datasets.fingerprint import Hasher

import lfattn
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import tiny, tokens


def round_trip(x):
    """The copy, and the names of ours that its pickle holds."""
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.update([f"{module}.{name}"] * module.startswith("lfattn"))
            return super().find_class(module, name)

    return Reader(io.BytesIO(pickle.dumps(x))).load(), names


@pytest.mark.parametrize(
    "model_type, options",
    [
        ("bert", {"global_projections": True, "unpad": True, "layers": {0: {"dilation": 2}}}),
        ("albert", {"layers": {1: {"window": 2}}}),
        *((x, {}) for x in ("t5", "bart", "deberta-v2", "longformer", "mpnet")),
    ],
)
def test_one_function_of_ours(model_type, options, tmp_path):
    lfattn.patch(tiny(model_type), window=4, max_length=100, **options).save_pretrained(tmp_path)
    model, inputs = lfattn.from_pretrained(tmp_path), tokens(90)
    again, names = round_trip(model)
    assert names == {"lfattn.hf.restore"}
    assert torch.equal(*(encoder_of(x)(**inputs)[0] for x in (again, model)))


def test_a_prompt():
    config = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=3)
    model = peft.get_peft_model(lfattn.patch(tiny("bert"), window=4), config).eval()
    inputs = tokens() | {"global_attention_mask": torch.rand(2, 40) < 0.1}
    again, names = round_trip(model)
    assert names == {"lfattn.hf.restore"}
    assert torch.equal(again(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_parts_pickle_and_have_fingerprints_that_follow_the_patch(model_type):
    def parts(window):
        model = lfattn.patch(tiny(model_type), window=window, max_length=100)
        encoder = encoder_of(model)
        return (
            model,
            model.forward,
            encoder.forward,
            encoder.config,
            type(model),
            type(encoder.config),
        )

    first, again, other = ([Hasher.hash(x) for x in parts(window)] for window in (4, 4, 6))
    assert first == again
    assert all(x != y for x, y in zip(first[:4], other, strict=False))
    *_, config, kind, _ = (round_trip(x)[0] for x in parts(4))
    assert (config.lfattn["window"], kind) == (4, type(tiny(model_type)))
