"""Does attn_implementation="lfattn" give eager's outputs, on the op wherever it should?"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
    StaticCache,
    masking_utils,
)

import lfattn
from compile_tests.models.sweep import NoSquares
from compile_tests.support.internals import any_length
from compile_tests.support.models import VOCABULARY, tiny, tokens
from compile_tests.support.windowed import LONG, WINDOW, both, op_calls

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
KINDS = ["mistral", "gemma2", "gemma3_text", "gpt_oss", "llama4_text", "modernbert"]


def windows(calls):
    return [(x.pattern.left, x.pattern.right) for x in calls if x.pattern.left < 1000]


@st.composite
def prompts(draw):
    """A model, and the pieces in which it reads a batch."""
    model_type, window = draw(st.sampled_from(KINDS)), draw(st.integers(2, 12))
    setting = {"llama4_text": "attention_chunk_size", "modernbert": "local_attention"}
    changes = {setting.get(model_type, "sliding_window"): window}
    caches = [None] if model_type == "modernbert" else [None, "dynamic", "sliding", "static"]
    cache = draw(st.sampled_from(caches))
    pieces = draw(st.lists(st.integers(1, 30), min_size=1, max_size=3 if cache else 1))
    length = sum(pieces)
    inputs = {"input_ids": torch.randint(7, VOCABULARY, (2, length))}
    places = st.lists(st.integers(0, length), min_size=2, max_size=2)
    index = torch.arange(length)
    layout = draw(st.sampled_from(["whole", "padded", "holes", *([] if cache else ["packed"])]))
    if layout == "packed":
        starts = [torch.tensor([0, *draw(places)]) for _ in range(2)]
        rows = [index - (x * (x <= index[:, None])).amax(1) for x in starts]
        inputs["position_ids"] = torch.stack(rows)
    elif layout != "whole":
        rows = [(index >= a) & (index <= b) for a, b in (sorted(draw(places)) for _ in range(2))]
        inputs["attention_mask"] = (torch.stack(rows) ^ (layout == "holes")).long()
    return model_type, changes, cache, pieces, inputs


def read(model, cache, pieces, inputs):
    if cache is None:
        return model(**inputs, use_cache=False)[0]
    kept = {
        "dynamic": DynamicCache,
        "sliding": lambda: DynamicCache(config=model.config),
        "static": lambda: StaticCache(model.config, max_cache_len=sum(pieces) + 5),
    }[cache]()
    outs, end = [], 0
    for size in pieces:
        end += size
        piece = {name: x[:, :end] for name, x in inputs.items()}
        piece["input_ids"] = piece["input_ids"][:, -size:]
        outs.append(model(**piece, past_key_values=kept, use_cache=True)[0])
    return torch.cat(outs, 1)


@given(prompts())
@torch.no_grad()
def test_any_window_padding_packing_and_cache(prompt):
    model_type, changes, cache, pieces, inputs = prompt
    ours, eager = both(model_type, **changes)
    real = inputs.get("attention_mask", inputs["input_ids"]).bool()
    with any_length(), op_calls() as calls:
        found = read(ours, cache, pieces, inputs)
    assert_close(found[real], read(eager, cache, pieces, inputs)[real], **CLOSE)
    assert found.isfinite().all()
    if model_type != "gemma2":  # whose cap only eager has, which averages a row with no key
        eager.set_attn_implementation("eager" if model_type == "gpt_oss" else "sdpa")
        assert_close(found, read(eager, cache, pieces, inputs), **CLOSE)
    assert calls or pieces[0] <= 13  # which the window may cover


@pytest.mark.parametrize(
    "model_type, auto, padded",
    [
        ("modernbert", AutoModelForQuestionAnswering, slice(-30, None)),
        ("modernbert", AutoModelForSequenceClassification, slice(3)),
        ("mistral", AutoModelForCausalLM, slice(100, 104)),
    ],
)
def test_a_head_that_reads_padding(model_type, auto, padded):
    """A reader's softmax spans it, a pooler takes it first, and it predicts the next token."""
    ours, stock = both(model_type, auto)
    stock.set_attn_implementation("sdpa")
    inputs = tokens(LONG)
    inputs["attention_mask"][:, padded] = 0
    with op_calls() as calls:
        found, expected = (x(**inputs)[0] for x in (ours, stock))
    assert calls
    assert_close(found, expected, **CLOSE)
    grads = (
        torch.autograd.grad(out.square().mean(), x.get_input_embeddings().weight)
        for out, x in ((found, ours), (expected, stock))
    )
    assert_close(*grads, **CLOSE)


@pytest.mark.parametrize("model_type", KINDS)
def test_nothing_is_n_by_n(model_type):
    ours, _ = both(model_type)
    inputs = tokens(LONG)
    inputs["attention_mask"][0, :9] = 0
    with NoSquares(LONG), op_calls() as calls:
        ours(**inputs)[0].sum().backward()
    assert windows(calls)


def test_gemma_4s_layers_that_share_their_keys():
    kinds = ["sliding_attention", "full_attention"] * 2
    ours, eager = both(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds
    )
    ids = tokens(LONG)["input_ids"]
    with NoSquares(LONG), op_calls() as calls:
        found = ours(ids)[0]
    assert len(windows(calls)) == 2
    assert_close(found, eager(ids)[0], **CLOSE)


def test_the_pattern_is_the_masks_and_not_a_keywords():
    expected = {"mistral": (7, 0), "modernbert": (4, 4), "t5gemma": (8, 8), "t5gemma2": (3, 4)}
    for model_type, window in expected.items():
        ours, _ = both(model_type)
        with op_calls() as calls:
            (ours.encoder if "t5" in model_type else ours)(**tokens(LONG))
        assert set(windows(calls)) == {window}


def test_cross_attention_as_long_as_its_source():
    """Its mask then looks like self-attention's, but a padded key's place holds a real query."""
    ours, eager = both("t5gemma")
    inputs = tokens(LONG) | {"decoder_input_ids": tokens(LONG)["input_ids"]}
    assert_close(ours(**inputs)[0], eager(**inputs)[0], **CLOSE)


@pytest.mark.parametrize("has_image", [False, True])
def test_image_tokens_that_see_each_other(has_image):
    ours, eager = both("gemma3")
    inputs = tokens(LONG) | {"token_type_ids": torch.zeros(2, LONG, dtype=torch.long)}
    inputs["token_type_ids"][:, 20:50] = has_image
    real = inputs["attention_mask"].bool()
    with op_calls() as calls:
        assert_close(ours(**inputs)[0][real], eager(**inputs)[0][real], **CLOSE)
    assert bool(calls) != has_image


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss", "modernbert"])
def test_a_mask_of_the_users_own(model_type):
    ours, eager = both(model_type)
    mask = torch.randn(2, 1, LONG, LONG)
    inputs = tokens(LONG) | {"attention_mask": mask}
    assert_close(ours(**inputs)[0], eager(**inputs)[0], **CLOSE)


RULES = {
    "every other key": lambda b, h, q, k: (q - k) % 2 == 0,
    "a first token for all": lambda b, h, q, k: (q - k < 4) | (k == 0),
    "a gap": lambda b, h, q, k: (q - k < 2) | (q - k > 4),
    "not itself": lambda b, h, q, k: (k < q) | (q < 1),
    "by example": lambda b, h, q, k: q - k <= b,
    "in torch's words": lambda b, h, q, k: torch.abs(q - k) < 3,
    "ids that come again": masking_utils.packed_sequence_mask_function(
        torch.arange(LONG).expand(2, -1) // 2 % 2
    ),
}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_a_rule_that_is_no_band_gets_stocks_mask(rule, compiles):
    def mask(config):
        return masking_utils.create_sliding_window_causal_mask(
            config, torch.zeros(2, LONG, 1), None, None, and_mask_function=RULES[rule]
        )

    ours, eager = both("mistral")
    found = (torch.compile(mask, fullgraph=True, backend="eager") if compiles else mask)(
        ours.config
    )
    assert torch.equal(found, mask(eager.config) == 0)


def test_a_model_that_computes_with_its_mask_gets_stocks():
    found, expected = (
        masking_utils.create_sliding_window_causal_mask(
            x.config, torch.zeros(2, LONG, 1), None, None
        )
        for x in both("gpt_oss")
    )
    assert not torch.is_tensor(found)
    for use in (
        lambda x: torch.ones(LONG) + x,
        lambda x: torch.cat([x, x], dim=-1),
        lambda x: x[:, :, -3:, :],
        lambda x: x[..., 3:9],
        lambda x: x == 0,
        lambda x: 2 * x,
        lambda x: x < 0,
        lambda x: x.to(torch.float64),
        lambda x: x.squeeze(1),
    ):
        assert torch.equal(use(found), use(expected))


def test_a_change_to_the_mask_counts():
    def hide(module, arguments, keywords):
        keywords["attention_mask"][:, :, 50:][..., 45:50] = False

    ours, stock = both("mistral")
    stock.set_attn_implementation("sdpa")
    inputs = tokens(LONG)
    unchanged = stock(**inputs)[0]
    for model in (ours, stock):
        model.layers[0].register_forward_pre_hook(hide, with_kwargs=True)
    assert torch.equal(ours(**inputs)[0], stock(**inputs)[0])
    assert not torch.allclose(ours(**inputs)[0], unchanged, **CLOSE)


def test_a_short_input_follows_its_mask_where_the_module_says_otherwise():
    """This model's mask is causal, and its attention modules say that they aren't."""
    ours, eager = (tiny("gemma3", implementation=name) for name in ("lfattn", "eager"))
    ids = tokens(12)["input_ids"]
    assert_close(ours(ids)[0], eager(ids)[0], **CLOSE)


class OwnConfig(PreTrainedConfig):
    sliding_window = WINDOW


class OwnAttentionOrSdpa(PreTrainedModel):
    config_class, _supports_sdpa = OwnConfig, True

    def forward(self, x):
        mask = masking_utils.create_sliding_window_causal_mask(self.config, x, None, None)
        return (x[:, None] @ x[:, None].mT + mask).softmax(3)


def test_someones_own_model_off_the_interface_gets_eagers_mask():
    x = torch.randn(2, LONG, 4)
    found, expected = (
        OwnAttentionOrSdpa(OwnConfig(attn_implementation=name))(x) for name in ("lfattn", "eager")
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss", "modernbert", "llama"])
@pytest.mark.parametrize("length", [5, LONG])
def test_attention_weights_are_eagers(model_type, length):
    ids = tokens(length)["input_ids"]
    found, expected = (x(ids, output_attentions=True).attentions for x in both(model_type))
    assert len(found) == 2
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("model_type", [*KINDS, "llama", "bert"])
def test_what_is_left_to_stock_has_its_bits_and_needs_no_kernel(model_type):
    ours, stock = both(model_type)
    if model_type not in ("gemma2", "gpt_oss"):  # SDPA has no cap and no sinks
        stock.set_attn_implementation("sdpa")
    inputs = tokens(LONG if model_type in ("llama", "bert") else 3 * WINDOW)
    with op_calls() as calls:
        assert torch.equal(ours(**inputs)[0], stock(**inputs)[0])
    assert not calls


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "xglm"])
def test_a_model_with_attention_of_its_own_gets_eagers_mask(model_type):
    ours, eager = (tiny(model_type, implementation=name) for name in ("lfattn", "eager"))
    ids = tokens()["input_ids"]
    assert torch.equal(ours(ids)[0], eager(ids)[0])


def test_sparse_blocks_that_only_their_own_kernel_reads_are_refused():
    module = both("llama")[0].layers[0].self_attn
    with pytest.raises(lfattn.UnsupportedModelError, match=r'set_attn_implementation\("sdpa"\)'):
        AttentionInterface()["lfattn"](
            module, *torch.randn(3, 1, 4, 5, 8), None, block_indices=torch.zeros(1)
        )


def test_a_nan_stays_in_its_own_document():
    ours, _ = both("mistral")
    embeddings, positions = torch.randn(1, 80, 32), torch.arange(80)[None] % 40
    embeddings[0, 39] = torch.nan
    out = ours(inputs_embeds=embeddings, position_ids=positions, use_cache=False)[0]
    assert out[0, 39].isnan().all()
    assert out[0, 40:].isfinite().all()
