"""Do whole models work: task heads, generation, saving, and types that no row describes?"""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import lfattn
from compile_tests.support.internals import as_in_a_new_process
from compile_tests.support.models import tiny, tokens

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "model_type, task",
    [
        *(("longformer", x) for x in ("MaskedLM", "SequenceClassification", "TokenClassification")),
        ("longformer", "QuestionAnswering"),
        ("longformer", "MultipleChoice"),
        ("led", "Seq2SeqLM"),
        ("led", "QuestionAnswering"),
    ],
)
def test_longformer_heads_keep_their_outputs_and_gradients(model_type, task):
    stock, inputs = tiny(model_type, getattr(transformers, f"AutoModelFor{task}")), tokens(37)
    inputs["input_ids"][:, [5, 6, 25]] = 2  # separators
    if model_type == "led":
        inputs |= {"decoder_input_ids": inputs["input_ids"][:, :6], "use_cache": False}
    if task == "MultipleChoice":
        inputs = {name: x[None] for name, x in inputs.items()}
    model = lfattn.patch(copy.deepcopy(stock))
    twos = inputs | {"attention_mask": inputs["attention_mask"] * (1 + (torch.arange(37) == 9))}
    given = inputs | {"global_attention_mask": (inputs["input_ids"] % 9 == 0).long()}
    for call in (inputs, twos, given):
        results = []
        for m in (model, stock):
            logits = m(**call)[0]
            logits = logits[:, :30] if logits.dim() > 1 and logits.shape[1] == 37 else logits
            grads = torch.autograd.grad(
                logits.square().mean(), m.parameters(), materialize_grads=True
            )
            results.append((logits, grads))
        assert_close(*results, **CLOSE)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert_close(compiled(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize(
    "model_type", ["bart", "t5", "led", "pegasus", "t5gemma", "encoder-decoder"]
)
def test_generate_and_reload(model_type, tmp_path):
    stock = tiny(model_type, AutoModelForSeq2SeqLM)
    options = {"max_new_tokens": 5, "num_beams": 2, "decoder_start_token_id": 3, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def logits(model, inputs):
        return model.generate(**inputs, **options).logits

    short, long = tokens(30), tokens(120) | {"global_attention_mask": torch.eye(2, 120).long()}
    same = lfattn.patch(copy.deepcopy(stock), window=None if model_type == "led" else 64)
    assert_close(logits(same, short), logits(stock, short), **CLOSE)

    model = lfattn.patch(stock, window=8, max_length=128)
    other = long | {"global_attention_mask": torch.eye(2, 120).long().roll(50, 1)}
    assert not torch.equal(logits(model, long)[0], logits(model, other)[0])
    model.save_pretrained(tmp_path)
    for again in (
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(logits(again, long), logits(model, long))


@pytest.mark.parametrize(
    "model_type", ["deberta-v2", "mpnet", "modernbert", "xlm", "roformer", "esm"]
)
def test_heads_train_with_checkpointing_and_reload(model_type, tmp_path):
    model = tiny(model_type, transformers.AutoModelForSequenceClassification)
    lfattn.patch(model, window=8, max_length=128)
    inputs = tokens(100) | {"global_attention_mask": torch.rand(2, 100) < 0.1}

    def gradients():
        torch.manual_seed(1)
        model.train().zero_grad()
        model(**inputs).logits.sum().backward()
        return [p.grad for p in model.parameters()]

    expected = gradients()
    for reentrant in (False, True) if model.supports_gradient_checkpointing else ():
        model.gradient_checkpointing_enable(
            gradient_checkpointing_kwargs={"use_reentrant": reentrant}
        )
        assert_close(gradients(), expected)
    model.eval().save_pretrained(tmp_path)
    assert_close(lfattn.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("model_type", ["modernbert", "t5", "deberta-v2", "mpnet", "xlm"])
def test_packed_documents_do_not_leak(model_type):
    options = {"conv_kernel_size": 0} if model_type == "deberta-v2" else {}
    model = lfattn.patch(tiny(model_type, **options))
    encoder = model.encoder if model_type == "t5" else model
    ids = tokens(batch=1)["input_ids"]
    apart = torch.cat([encoder(part)[0] for part in ids.split(25, 1)], 1)
    assert_close(encoder(ids, seq_idx=(torch.arange(40) >= 25)[None])[0], apart, **CLOSE)


def test_a_windowed_model_keeps_its_full_layers_up_to_its_trained_length():
    model = lfattn.patch(tiny("modernbert"))
    found = lfattn.describe(model)
    assert (found.full_length, [x.window for x in found.layers]) == (66, [(33, 33), (4, 4)])
    layers = lfattn.describe(lfattn.patch(tiny("modernbert"), window=16)).layers
    assert [(x.window, x.global_tokens) for x in layers] == [((8, 8), "ends"), ((4, 4), "none")]
    with pytest.raises(ValueError, match="global_tokens='first' needs window="):
        lfattn.patch(tiny("longformer"), global_tokens="first")


def test_bigbird_is_refused_until_a_window_is_given():
    model = tiny("big_bird", attention_type="block_sparse", block_size=2, num_random_blocks=1)
    with pytest.raises(lfattn.UnsupportedModelError, match=r"random blocks.*window="):
        lfattn.patch(model)
    inputs, full = tokens(), lfattn.patch(tiny("big_bird"), window=8)
    full.load_state_dict(lfattn.patch(model, window=8).state_dict())
    assert_close(model(**inputs)[0], full(**inputs)[0])
    assert lfattn.unpatch(model).attention_type == "block_sparse"


def test_audio_end_to_end():
    stock = tiny("wav2vec2")
    inputs = {
        "input_values": torch.randn(2, 8000),
        "attention_mask": (torch.arange(8000) < torch.tensor([[8000], [5000]])).long(),
    }
    model = lfattn.patch(copy.deepcopy(stock))
    assert_close(model(**inputs)[0][:, :15], stock(**inputs)[0][:, :15], **CLOSE)
    assert not torch.allclose(
        lfattn.patch(model, window=2)(**inputs)[0], stock(**inputs)[0], atol=0.1
    )


class NewConfig(PreTrainedConfig):
    model_type = "new"
    vocab_size, num_attention_heads = 100, 2


def _stock_attention(module, query, key, value, mask, extra=None, **_):
    scores = (
        query @ key.mT / 8**0.5 + (0 if mask is None else mask) + (0 if extra is None else extra)
    )
    return (scores.softmax(3) @ value).transpose(1, 2), None


class NewAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.project = config, nn.Linear(16, 48)

    def forward(self, hidden, attention_mask):
        parts = self.project(hidden).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, _stock_attention
        )
        extra = torch.arange(hidden.shape[1]) / 4 if self.config.has_own_trick else None
        return attend(self, *parts, attention_mask, extra=extra)[0].flatten(2)


class NewModel(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed, self.attention = nn.Embedding(100, 16), NewAttention(config)

    def forward(self, input_ids, attention_mask=None, **_):
        hidden = self.embed(input_ids)
        mask = transformers.masking_utils.create_bidirectional_mask(
            self.config, hidden, attention_mask
        )
        return (self.attention(hidden, mask),)


def test_an_unknown_model_is_checked_and_not_trusted():
    stock, inputs = NewModel(NewConfig(has_own_trick=False)), tokens()
    model = lfattn.patch(copy.deepcopy(stock))
    assert_close(model(**inputs)[0][0], stock(**inputs)[0][0])
    assert not torch.allclose(lfattn.patch(model, window=2)(**inputs)[0], stock(**inputs)[0])

    tricky = NewModel(NewConfig(has_own_trick=True))
    with pytest.raises(lfattn.UnsupportedModelError, match="'new' model: a patched copy differs"):
        lfattn.patch(tricky)
    assert type(tricky) is NewModel
    assert not hasattr(tricky.config, "lfattn")


def test_a_seq2seq_encoder_follows_its_models_config_but_stays_patched():
    model, inputs = lfattn.patch(tiny("bart"), window=4), tokens()
    expected = model(**inputs).encoder_last_hidden_state
    model.config.output_hidden_states = True
    model.set_attn_implementation("eager")
    assert_close(model(**inputs).encoder_hidden_states[-1], expected)


def test_a_model_built_around_a_patched_encoder_is_saved_with_the_patch(tmp_path):
    decoder = tiny(
        "bert", transformers.AutoModelForCausalLM, is_decoder=True, add_cross_attention=True
    )
    model = transformers.EncoderDecoderModel(
        encoder=lfattn.patch(tiny("bert"), window=4), decoder=decoder
    )
    model.eval().save_pretrained(tmp_path)
    inputs = tokens(100)
    assert_close(lfattn.from_pretrained(tmp_path).encoder(**inputs)[0], model.encoder(**inputs)[0])


def test_mpnet_trains_after_its_first_call_was_in_inference_mode(monkeypatch):
    as_in_a_new_process(monkeypatch)
    stock, inputs = tiny("mpnet"), tokens(12)
    model = lfattn.patch(tiny("mpnet"))
    with torch.inference_mode():
        model(**inputs)
    for each in (stock, model):
        each(**inputs)[0][0, :, 0].sum().backward()
    assert_close(*(x.encoder.relative_attention_bias.weight.grad for x in (model, stock)))


def test_mpnet_follows_buckets_of_the_users_that_change():
    stock, inputs, farthest = tiny("mpnet"), tokens(), [128]
    model, bucket = lfattn.patch(tiny("mpnet")), stock.encoder.relative_position_bucket
    for each in (stock, model):
        each.encoder.relative_position_bucket = lambda x, **_: bucket(x, max_distance=farthest[0])
    for farthest[0] in (128, 16):
        assert_close(model(**inputs)[0], stock(**inputs)[0], **CLOSE)
