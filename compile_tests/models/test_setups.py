"""Do a call's masks reach attention, however the model is wrapped, replayed or subclassed?"""

import contextlib
import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoModel,
    AutoModelForTokenClassification,
    BertModel,
    BertPreTrainedModel,
    LlamaModel,
)
from transformers.masking_utils import create_bidirectional_mask

import lfattn
from compile_tests.support.models import saved, tiny, tokens, word_tokenizer
from compile_tests.support.tools import run_python

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def marked(length=40):
    return tokens(length) | {"global_attention_mask": torch.rand(2, length) < 0.1}


def gradients(model, *calls):
    """Of several calls, with one backward after all of them."""
    model.zero_grad()
    sum(model(**inputs)[0].sin().sum() for inputs in calls).backward()
    return [x.grad for x in model.parameters()]


@pytest.mark.filterwarnings("ignore:.*REENTRANT")
@pytest.mark.parametrize("how", CheckpointImpl)
@pytest.mark.parametrize(
    "parts",
    [("Layer",), ("Attention",), ("Encoder", "Transformer"), ("Layer", "Encoder", "Transformer")],
)
@pytest.mark.parametrize("model_type", ["bert", "albert", "esm"])
def test_torchs_checkpoint_wrappers(model_type, parts, how):
    model = tiny(model_type, AutoModelForTokenClassification)
    lfattn.patch(model, window=4, layers={1: {"window": 10}}, max_length=1)
    calls = marked(), marked(30)
    expected = gradients(model, *calls)
    reentrant = how is CheckpointImpl.REENTRANT
    apply_activation_checkpointing(
        model,
        functools.partial(checkpoint_wrapper, checkpoint_impl=how),
        # A reentrant checkpoint tracks only the tensors in a tuple, which a stack doesn't return.
        lambda x: (
            type(x).__name__.endswith(parts) and not (reentrant and x is model.base_model.encoder)
        ),
    )
    assert_close(gradients(model, *calls), expected, **CLOSE)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "deberta-v2", "longformer", "t5"])
def test_the_masks_reach_a_checkpointed_layer_as_an_argument(model_type):
    """So the layer runs again from its arguments alone, also on another thread."""
    model, seen = lfattn.patch(tiny(model_type), window=4), []
    encoder = model.encoder if model_type == "t5" else model
    layer = next(x for x in encoder.modules() if isinstance(x, nn.ModuleList))[0]
    hook = layer.register_forward_hook(lambda *call: seen.extend(call[1:]), with_kwargs=True)
    encoder(**marked())
    hook.remove()
    args, kwargs, expected = seen
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(layer, *args, **kwargs).result()[0], expected[0])


def test_a_checkpointed_position_table_is_replayed_with_its_positions():
    model, inputs = lfattn.patch(tiny("bart")).encoder, tokens(150)
    expected = gradients(model, inputs)
    model.embed_positions.forward = functools.partial(
        checkpoint, model.embed_positions.forward, use_reentrant=False
    )
    assert_close(gradients(model, inputs), expected)


class Head(BertPreTrainedModel):
    def __init__(self, encoder):
        super().__init__(encoder.config)
        self.bert, self.around = encoder, lambda function, x: function(x)

    def forward(self, input_ids, attention_mask):
        def encode(vectors):
            return self.bert(inputs_embeds=vectors, attention_mask=attention_mask)[0].tanh()

        return (self.around(encode, self.bert.embeddings.word_embeddings(input_ids)),)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inner", ["plain", "checkpointed", "compiled"])
def test_a_head_that_checkpoints_its_encoder(reentrant, inner):
    model = lfattn.patch(Head(tiny("bert")), window=4, max_length=1)
    calls = marked(), tokens(), marked()
    expected = gradients(model, *calls)
    model.around = functools.partial(checkpoint, use_reentrant=reentrant)
    layers = model.bert.encoder.layer
    for at in range(2 * (inner != "plain")):
        compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
        layers[at] = checkpoint_wrapper(compiled(layers[at]) if inner == "compiled" else layers[at])
    assert_close(gradients(model, *calls), expected, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_that_checkpoints_its_compiled_encoder(reentrant):
    model = lfattn.patch(Head(tiny("bert")), window=4, max_length=1)
    model.bert.pooler = None  # unused, so only compiled code would give it gradients
    calls = marked(), tokens(), marked()
    expected = gradients(model, *calls)
    model.around = functools.partial(checkpoint, use_reentrant=reentrant)
    model.bert.compile(backend="aot_eager", fullgraph=True)
    assert_close(gradients(model, *calls), expected, **CLOSE)


def test_a_backward_that_raised_leaves_no_masks_behind():
    model, inputs = lfattn.patch(Head(tiny("bert")), window=4, max_length=1), tokens()
    expected = model.bert(**inputs)[0]
    model.around = functools.partial(checkpoint, use_reentrant=True)
    out = model(**marked())[0]
    hook = model.bert.encoder.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        out.sum().backward()
    hook.remove()
    assert_close(torch.compile(model.bert, fullgraph=True, backend="eager")(**inputs)[0], expected)
    assert_close(model.bert(**inputs)[0], expected)


def test_threads_train_one_checkpointed_model():
    model, calls = (
        lfattn.patch(Head(tiny("bert")), window=4, max_length=1),
        [marked() for _ in range(6)],
    )
    weight = model.bert.embeddings.word_embeddings.weight

    def gradient(inputs):
        return torch.autograd.grad(model(**inputs)[0].sin().sum(), weight)

    expected = list(map(gradient, calls))
    model.around = functools.partial(checkpoint, use_reentrant=False)
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(gradient, calls)), expected)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("part", ["", "bert", "bert.encoder"])
def test_a_compiled_part_with_checkpointing(part):
    model = lfattn.patch(tiny("bert", AutoModelForTokenClassification), window=4, max_length=1)
    calls = marked(), marked()
    expected = gradients(model, *calls)
    apply_activation_checkpointing(model, check_fn=lambda x: type(x).__name__ == "BertLayer")
    model.get_submodule(part).compile(backend="aot_eager", fullgraph=True)
    assert_close(gradients(model, *calls), expected, **CLOSE)


@pytest.mark.sweep
def test_a_bare_patch_with_checkpointing_and_every_size_dynamic():
    model, inputs = lfattn.patch(tiny("distilbert", dropout=0, attention_dropout=0)), tokens(99)
    expected = gradients(model.train(), inputs)
    model.gradient_checkpointing_enable()
    compiled = torch.compile(model, backend="eager", dynamic=True)
    assert_close(gradients(compiled, inputs), expected, **CLOSE)


class MeanPooled(BertModel):
    def forward(self, input_ids, attention_mask):
        hidden = super().forward(input_ids, attention_mask)[0] * attention_mask[..., None]
        return hidden.sum(1) / attention_mask.sum(1, keepdim=True)


class Prefixed(MeanPooled):
    """Changes the input before it calls a `forward` that is not transformers' either."""

    def forward(self, *ids):
        ids = nn.functional.pad(ids[0], (2, 0), value=5)
        return super().forward(ids, (ids % 9 != 0).long())


class Rewritten(BertModel):
    """Runs the layers itself, under a mask of its own making."""

    def forward(self, input_ids, attention_mask):
        hidden, real = self.embeddings(input_ids), attention_mask * (input_ids % 9 != 0)
        hidden = self.encoder(hidden, create_bidirectional_mask(self.config, hidden, real))[0]
        return (hidden * real[..., None]).sum(1)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("kind", [MeanPooled, Prefixed, Rewritten])
def test_a_subclass_with_its_own_forward(kind, tmp_path):
    stock, inputs = kind(tiny("bert").config).eval(), tuple(tokens().values())
    stock.load_state_dict(tiny("bert").state_dict())
    model = lfattn.patch(copy.deepcopy(stock), window=66, block=44, max_length=1)
    assert_close(model(*inputs), stock(*inputs), **CLOSE)
    narrow = lfattn.patch(model, window=2, block=1)(*inputs)
    assert not torch.allclose(narrow, stock(*inputs), atol=0.01)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(*inputs), narrow)
    model.save_pretrained(tmp_path)
    assert_close(kind.from_pretrained(tmp_path)(*inputs), narrow)
    inputs = tuple(tokens(200).values())
    bare, grown = (lfattn.patch(copy.deepcopy(stock), window=8, max_length=x) for x in ("any", 202))
    assert_close(bare(*inputs), grown(*inputs), **CLOSE)


def test_a_forward_with_a_mask_over_pairs_is_refused():
    class Triangular(BertModel):
        def forward(self, input_ids, attention_mask):
            seen = torch.ones(input_ids.shape[1], input_ids.shape[1], dtype=torch.bool).tril()
            return self.encoder(self.embeddings(input_ids), seen)

    with pytest.raises(lfattn.UnsupportedModelError, match="differs from the stock model"):
        lfattn.patch(Triangular(tiny("bert").config))


@contextlib.contextmanager
def coarse_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("setting", [contextlib.nullcontext, coarse_products])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_trial_run_judges_alike_in_every_precision(dtype, setting):
    """Deep enough for bfloat16's rounding to grow, and wrong by less than that."""

    class SlightlyWrong(LlamaModel):
        def forward(self, input_ids, attention_mask):
            out = super().forward(input_ids, attention_mask)[0]
            return out * (1 if self.config._attn_implementation == "eager" else 1.01)

    sound = tiny("llama", num_hidden_layers=24).to(dtype)
    weights = [x.clone() for x in sound.parameters()]
    with setting():
        lfattn.patch(sound)
        with pytest.raises(lfattn.UnsupportedModelError, match="differs from the stock model"):
            lfattn.patch(SlightlyWrong(tiny("llama").config).to(dtype))
    assert_close(list(sound.parameters()), weights, atol=0, rtol=0)


def test_the_trial_run_leaves_torchs_precision_settings_alone():
    class WithFlags(LlamaModel):
        def forward(self, input_ids, attention_mask):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(input_ids, attention_mask)

    with torch.backends.flags(fp32_precision="bf16"):
        lfattn.patch(tiny("llama"))
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"
    assert lfattn.describe(lfattn.patch(WithFlags(tiny("llama").config))).patched


@pytest.mark.parametrize("model_type", ["llama", "hubert"])
def test_the_trial_run_of_a_half_precision_model_on_disk(model_type, tmp_path):
    stock = tiny(model_type).bfloat16()
    stock.save_pretrained(tmp_path)
    places = {
        name: "cpu" for name, _ in [*stock.named_children(), *stock.named_parameters(recurse=False)]
    }
    places["layers" if model_type == "llama" else "encoder"] = "disk"
    model = AutoModel.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    lfattn.patch(model, window=64)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}


def test_checking_a_copied_attention_class_changes_no_weight():
    model = tiny("longformer")
    for layer in model.encoder.layer:
        module = layer.attention.self
        module.__class__ = type(type(module).__name__, (type(module),), {})
    before = copy.deepcopy(model.state_dict())
    assert_close(lfattn.patch(model).state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["bert", "bart"])
def test_offloaded_weights(model_type, tmp_path):
    tiny(model_type).save_pretrained(tmp_path)
    options, inputs = {"window": 4, "max_length": 100, "global_projections": True}, marked(100)
    # Older releases of Accelerate refuse to offload a whole model.
    devices = {"embeddings": "disk", "encoder": "disk", "pooler": "cpu"}
    if model_type == "bart":
        parts = ("embed_positions", "layers", "layernorm_embedding")
        devices = dict.fromkeys(("shared", "decoder", "encoder.embed_tokens"), "cpu")
        devices |= {f"encoder.{part}": "disk" for part in parts}
    on_disk = {"device_map": devices, "offload_folder": tmp_path / "offloaded"}
    resident = lfattn.patch(tiny(model_type), **options)
    expected = resident(**inputs)[0]
    model = lfattn.patch(AutoModel.from_pretrained(tmp_path, **on_disk), **options)
    assert_close(model(**inputs)[0], expected)
    model.save_pretrained(tmp_path / "long")
    assert_close(lfattn.from_pretrained(tmp_path / "long", **on_disk)(**inputs)[0], expected)
    assert_close(lfattn.unpatch(model)(**(short := tokens()))[0], tiny(model_type)(**short)[0])


def test_a_hook_that_was_removed():
    model, inputs = tiny("bert"), tokens()
    remove_hook_from_module(add_hook_to_module(model, ModelHook()))
    assert_close(
        lfattn.patch(model, window=4)(**inputs)[0],
        lfattn.patch(tiny("bert"), window=4)(**inputs)[0],
    )


@pytest.mark.parametrize(
    "model_type", ["bert", "roberta", "modernbert", "bart", "m2m_100", "prophetnet"]
)
def test_packed_documents_with_padding(model_type):
    model = lfattn.patch(tiny(model_type), window=8, max_length=1)
    encoder = model.encoder if model.config.is_encoder_decoder else model
    first, second = tokens(50, 1)["input_ids"], tokens(45, 1)["input_ids"]
    padding = torch.full((1, 4), model.config.pad_token_id)
    ids = torch.cat([padding, first, padding, second, padding], 1)
    real, later = ids != model.config.pad_token_id, torch.arange(107)[None] >= 56
    found = encoder(input_ids=ids, attention_mask=real, seq_idx=later)[0][real]
    assert_close(found, torch.cat([encoder(x)[0][0] for x in (first, second)]), **CLOSE)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "modernbert"])
def test_the_flattening_collator(model_type):
    model = lfattn.patch(tiny(model_type), window=4, max_length=1)
    rows = [
        {name: x[0].tolist() for name, x in marked(n).items() if name != "attention_mask"}
        for n in (20, 15)
    ]
    batch = lfattn.Collator(transformers.DataCollatorWithFlattening())(rows)
    del batch["labels"]
    apart = [model(**{name: torch.tensor([x]) for name, x in row.items()})[0] for row in rows]
    assert_close(model(**batch)[0], torch.cat(apart, 1), **CLOSE)
    if model_type != "bert":
        with pytest.warns(UserWarning, match="position_ids start again at 0.*Pass seq_idx="):
            model(batch["input_ids"], position_ids=batch["position_ids"])


def test_a_model_that_had_flash_attention_splits_by_position():
    model, ids = tiny("modernbert"), tokens(batch=1)["input_ids"]
    model.config._attn_implementation = "flash_attention_2"
    positions = torch.cat([torch.arange(25), torch.arange(15)])[None]
    found = lfattn.patch(model)(ids, position_ids=positions)[0]
    assert_close(found, torch.cat([model(x)[0] for x in ids.split(25, 1)], 1), **CLOSE)


def test_the_multiple_choice_collator():
    collate = lfattn.Collator(transformers.DataCollatorForMultipleChoice(word_tokenizer()))
    row = {
        "input_ids": [[5, 6], [5, 6, 7]],
        "global_attention_mask": [[0, 1], [1, 0, 1]],
        "label": 0,
    }
    assert collate([row])["global_attention_mask"].tolist() == [[[0, 1, 0], [1, 0, 1]]]
    with pytest.raises(ValueError, match="Example 1 of this batch has 3 tokens, and none"):
        collate([row, row | {"global_attention_mask": [[0, 1]]}])


def test_dilation_warns_where_it_rewrites_trained_windows(recwarn):
    with pytest.warns(UserWarning, match=r"dilation=2 also changes .* layers \[1\].*layers="):
        model = lfattn.patch(tiny("modernbert"), window=16, dilation=2)
    assert [x.dilation for x in lfattn.describe(model).layers] == [(2,), (2,)]
    lfattn.patch(tiny("modernbert"), window=16, layers={0: {"dilation": 2}})
    assert not recwarn


def test_length_limits_are_never_lowered_and_come_back(tmp_path):
    model = SentenceTransformer(saved(tiny("bert"), tmp_path / "stock"), device="cpu")
    model.max_seq_length = 16
    assert lfattn.patch(lfattn.patch(model), max_length=8).max_seq_length == 16
    lfattn.patch(model, max_length=100).save(str(tmp_path / "long"), create_model_card=False)
    for each in (copy.deepcopy(model), SentenceTransformer(str(tmp_path / "long")), model):
        assert (each.max_seq_length, lfattn.unpatch(each).max_seq_length) == (100, 16)

    for model_type, found, patched in (("t5", 9000, 9000), ("bert", 9000, 4096), ("t5", 512, 4096)):
        tokenizer = word_tokenizer(model_max_length=found)
        model = lfattn.patch(tiny(model_type), tokenizer=tokenizer, max_length=4096)
        assert tokenizer.model_max_length == patched
        lfattn.unpatch(model)
        assert tokenizer.model_max_length == found


@pytest.mark.sweep
def test_growing_a_table_takes_memory_near_its_size():
    code = """
        import resource, lfattn
        from compile_tests.support.models import tiny
        lfattn.patch(tiny("bert"))
        sizes = {"hidden_size": 768, "num_attention_heads": 1, "num_hidden_layers": 1}
        for model in (tiny("bert", **sizes), tiny("roformer", **sizes)):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            lfattn.patch(model, max_length=40960)
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
            print(grown * 1024 / (40960 * 768 * 4))
    """
    assert max(map(float, run_python(code).split())) < 1.5


def test_a_global_mask_does_not_reach_a_second_run_unasked():
    class Twice(Head):
        def forward(self, input_ids, **others):
            return self.bert(input_ids, **others)[0], self.bert(input_ids.flip(1))[0]

    with pytest.raises(ValueError, match="this head made 2"):
        lfattn.patch(Twice(tiny("bert")), window=4)(**marked())
