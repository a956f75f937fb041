"""On a long input, do token-wise parts run in slices, and only where nobody could tell?"""

import copy
import functools
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import lfattn
from benchmarks.memory import peak_of
from compile_tests.support.internals import as_in_a_new_process
from compile_tests.support.models import tiny, tokens

LENGTH, WIDE = 2311, 48  # a prime, and the tiny models' feed-forward


class WideProducts(TorchFunctionMode):
    """Notes the tokens in each product that makes the feed-forward's wide activation."""

    def __init__(self):
        super().__init__()
        self.tokens = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.nn.functional.linear and result.shape[-1] >= WIDE:
            self.tokens.append(result.shape[:-1].numel())
        return result


class Norms(WideProducts):
    """Notes the tokens in each layer norm, which ends the embeddings and both halves of a layer."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.layer_norm:
            self.tokens.append(args[0].shape[:-1].numel())
        return function(*args, **kwargs or {})


def patched(model_type="bert", **options):
    return lfattn.patch(tiny(model_type), window=8, max_length="any", **options)


def run(model, inputs, watch=WideProducts):
    with torch.no_grad(), watch() as seen:
        out = model(**inputs)[0]
    return out, max(seen.tokens)


@pytest.mark.parametrize("model_type", ["bert", "albert", "distilbert", "longformer", "xlm"])
def test_slices_give_the_same_outputs(model_type):
    model, inputs = patched(model_type), tokens(LENGTH)
    whole = model(**inputs)[0]  # with gradients, so in one piece
    found, most = run(model, inputs)
    assert most <= 1024
    assert_close(found, whole)


@pytest.mark.parametrize(
    "model_type", ["bert", "camembert", "electra", "longformer", "mpnet", "roberta", "xlm-roberta"]
)
def test_embeddings_are_sliced_with_each_tokens_own_position(model_type):
    model, inputs = patched(model_type), tokens(LENGTH)
    with torch.no_grad(), Norms() as seen:
        found = model(**inputs)[0]
    assert seen.tokens[0] <= 1024
    assert_close(found, model(**inputs)[0])


@pytest.mark.parametrize("given", ["inputs_embeds", "position_ids", "token_type_ids"])
def test_no_norm_of_bert_takes_a_whole_long_input(given):
    model, inputs = patched(), tokens(LENGTH)
    inputs[given] = {
        "inputs_embeds": torch.randn(2, LENGTH, 32),
        "position_ids": torch.randperm(LENGTH)[None],  # shared by the batch
        "token_type_ids": torch.randint(2, (2, LENGTH)),
    }[given]
    if given == "inputs_embeds":
        del inputs["input_ids"]
    found, most = run(model, inputs, Norms)
    assert most <= 1024
    assert_close(found, model(**inputs)[0])


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_embeddings_that_count_their_own_positions_are_left_whole(model_type):
    model = lfattn.patch(tiny(model_type, max_position_embeddings=LENGTH + 2), window=8)
    inputs = {"input_ids": tokens(LENGTH)["input_ids"]}  # with padding, we would give positions
    assert_close(run(model, inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize("model_type", ["mobilebert", "esm"])
def test_embeddings_that_look_across_tokens_are_left_whole(model_type):
    settings = {"token_dropout": True, "mask_token_id": 5} if model_type == "esm" else {}
    model = lfattn.patch(tiny(model_type, **settings), window=8, max_length="any")
    inputs, seen = tokens(LENGTH), []
    model.embeddings.register_forward_hook(lambda module, args, out: seen.append(out))
    run(model, inputs)
    model(**inputs)
    assert torch.equal(*seen)


def test_with_unpadding_and_after_a_copy_a_pickle_or_unpatching():
    model, inputs = patched(unpad=True), tokens(LENGTH)
    whole = model(**inputs)[0]
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        found, most = run(each, inputs)
        assert most <= 1024
        assert_close(found, whole)
    assert type(lfattn.unpatch(model).encoder.layer[0]) is type(tiny("bert").encoder.layer[0])


def test_a_layer_that_was_wrapped_since_hinders_neither_patch_nor_unpatch():
    model, inputs = patched(), tokens(LENGTH)
    expected, (first, second) = model(**inputs)[0], model.encoder.layer
    first.forward = functools.partial(first.forward)
    second.__class__ = type("Sharded", (type(second),), {})  # as FSDP2 does
    assert_close(run(lfattn.patch(model, window=8, max_length="any"), inputs)[0], expected)
    short = tokens()
    assert_close(lfattn.unpatch(model)(**short)[0], tiny("bert")(**short)[0])


def test_a_copy_keeps_a_class_that_was_put_on_since():
    class Twice:
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    model, inputs = patched(), tokens()
    layer = model.encoder.layer[1]
    layer.__class__ = type("Wrapped", (Twice, type(layer)), {})
    assert_close(copy.deepcopy(model)(**inputs)[0], model(**inputs)[0])


@torch.no_grad()
def test_vmap_over_a_weight_of_the_feed_forward():
    model, inputs, name = patched(), tokens(20_011), "encoder.layer.1.output.dense.weight"

    def given(weight):
        return torch.func.functional_call(model, {name: weight}, kwargs=inputs)[0]

    weights = torch.randn(2, 32, WIDE)
    assert_close(torch.vmap(given)(weights), torch.stack([*map(given, weights)]))


def test_a_long_input_holds_under_seven_copies_of_the_hidden_states():
    model = tiny("bert", hidden_size=128, num_attention_heads=2, intermediate_size=512)
    model, inputs = lfattn.patch(model, window=8, max_length="any"), tokens(20_011, batch=1)
    with torch.no_grad():
        assert peak_of(lambda: model(**inputs), "cpu") < 7 * 20_011 * 128 * 4


def test_a_hook_sees_every_token_at_once():
    model, shapes = patched(), []
    layer = model.encoder.layer[0].intermediate
    layer.register_forward_hook(lambda module, args, out: shapes.append(out.shape))
    run(model, tokens(LENGTH))
    assert shapes == [(2, LENGTH, WIDE)]


class ScaledByAll(torch.nn.Module):
    """As dynamic quantisation is."""

    def forward(self, x):
        return x / x.abs().max()


def test_what_may_look_across_tokens_is_left_whole():
    model = patched()
    for layer in model.encoder.layer:
        layer.intermediate.intermediate_act_fn = ScaledByAll()
    adapted = get_peft_model(patched(), LoraConfig(target_modules=["dense"])).eval()
    for each in (model, adapted, patched().train()):
        assert run(each, tokens(LENGTH))[1] == 2 * LENGTH


def test_a_function_of_the_users_is_left_whole(monkeypatch):
    model = patched()
    for layer in model.encoder.layer:
        del layer.intermediate.intermediate_act_fn
        layer.intermediate.intermediate_act_fn = lambda x: x / x.abs().max()
    assert run(model, tokens(LENGTH))[1] == 2 * LENGTH

    model, cls = patched(), type(layer.intermediate)
    replaced = functools.wraps(cls.forward)(lambda self, x: self.dense(x / x.abs().max()))
    monkeypatch.setattr(cls, "forward", replaced)
    assert run(model, tokens(LENGTH))[1] == 2 * LENGTH


def test_a_method_that_is_replaced_after_patching_runs_on_every_token(monkeypatch):
    model, cls, shapes = patched(), type(tiny("bert").encoder.layer[0]), []
    stock = cls.feed_forward_chunk

    def replaced(self, hidden):
        shapes.append(hidden.shape[:2])
        return stock(self, hidden)

    monkeypatch.setattr(cls, "feed_forward_chunk", replaced)
    run(model, tokens(LENGTH))
    assert shapes == [(2, LENGTH)] * 2


@pytest.mark.parametrize(
    "path, name",
    [
        ("embeddings", "forward"),
        ("encoder.layer.0.attention.output", "forward"),
        ("encoder.layer.0", "feed_forward_chunk"),
    ],
)
def test_a_method_that_was_wrapped_on_its_class_runs_on_every_token(monkeypatch, path, name):
    stored, cls = pickle.dumps(patched()), type(tiny("bert").get_submodule(path))
    stock, inputs = getattr(cls, name), tokens(LENGTH)

    @functools.wraps(stock)
    def centred(*args, **kwargs):
        out = stock(*args, **kwargs)
        return out - out.mean(1, keepdim=True)

    monkeypatch.setattr(cls, name, centred)
    as_in_a_new_process(monkeypatch)
    for model in (patched(), pickle.loads(stored)):
        assert_close(run(model, inputs)[0], model(**inputs)[0])


def test_a_module_of_torchs_that_mixes_tokens_is_left_whole():
    model, inputs = patched(), tokens(LENGTH)
    model.embeddings.dropout = torch.nn.AvgPool2d((3, 1), 1, (1, 0)).eval()
    assert_close(run(model, inputs)[0], model(**inputs)[0])


def test_short_documents_are_left_whole():
    assert run(patched(), tokens(60, batch=50))[1] == 60 * 50
