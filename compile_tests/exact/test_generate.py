"""Does `generate` give stock's logits, with the prompt read on the op?"""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DynamicCache

from compile_tests.support.models import tokens
from compile_tests.support.windowed import LONG, WINDOW, both, op_calls

WAYS = {
    "sliding cache": dict,
    "dynamic cache": lambda: {"past_key_values": DynamicCache()},
    "static cache": lambda: {"cache_implementation": "static"},
    "no cache": lambda: {"use_cache": False},
    "beams": lambda: {"num_beams": 3},
    "pieces": lambda: {"prefill_chunk_size": 100},
    "pieces in a static cache": lambda: {
        "prefill_chunk_size": 100,
        "cache_implementation": "static",
    },
}


def logits(model, inputs, **options):
    out = model.generate(
        **inputs,
        **options,
        max_new_tokens=3,
        min_new_tokens=3,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(out.logits)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gemma3_text", "gpt_oss"])
def test_each_cache_and_search(model_type, way):
    ours, eager = both(model_type, AutoModelForCausalLM)
    inputs = tokens(LONG)
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    with op_calls() as calls:
        found = logits(ours, inputs, **WAYS[way]())
    assert_close(found, logits(eager, inputs, **WAYS[way]()), atol=1e-4, rtol=1e-4)
    lengths = [x.qkv.query.shape[2] for x in calls if x.pattern.left == WINDOW - 1]
    assert sum(lengths) >= LONG - 30, "the op didn't read the whole prompt"


@pytest.mark.parametrize("model_type", ["mistral", "gpt_oss"])
def test_padding_on_the_right_from_which_it_goes_on(model_type):
    ours, eager = both(model_type, AutoModelForCausalLM)
    inputs = tokens(LONG)
    inputs["attention_mask"][-1, -7:-3] = 1
    assert_close(logits(ours, inputs), logits(eager, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [5, LONG])
def test_gemma_4_which_keeps_only_its_masks_last_rows(length):
    """Under the name "sdpa" it takes care where the mask is None. Under ours it doesn't."""
    kinds = ["sliding_attention", "full_attention"] * 2
    changes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": kinds}
    ids = tokens(length)["input_ids"]
    models = both("gemma4_text", AutoModelForCausalLM, **changes)
    with torch.no_grad():
        found, expected = (model(ids, logits_to_keep=3).logits for model in models)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
