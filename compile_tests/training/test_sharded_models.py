"""Does a model whose sequence is sharded give the outputs, gradients and losses of one process?"""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import lfattn
from compile_tests.models import verdicts
from compile_tests.support.models import saved, tiny, tokens, words
from compile_tests.support.ranks import on_ranks
from examples import sequence_parallel

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def own(x):
    size = -(-x.shape[1] // dist.get_world_size())
    return x[:, size * dist.get_rank() : size * (dist.get_rank() + 1)]


def assert_mean_gradients(sharded, alone):
    pairs = [(x, y) for x, y in zip(sharded.parameters(), alone.parameters(), strict=True)]
    found, expected = (
        torch.cat([(x * 0 if x.grad is None else x.grad).detach().flatten() for x in weights])
        for weights in zip(*pairs, strict=True)
    )
    dist.all_reduce(found)
    assert (found / dist.get_world_size() - expected).norm() < 1e-4 * expected.norm()


def compare_encoder(alone, inputs, mesh):
    sharded = lfattn.shard_sequence(copy.deepcopy(alone), mesh)
    found, expected = (x(**inputs, output_hidden_states=True) for x in (sharded, alone))
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    for ours, whole in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours[own(real)], own(whole)[own(real)], atol=3e-4, rtol=1e-4)
    losses = [found[0][own(real)].sin().sum() * mesh.size(), expected[0][real].sin().sum()]
    if expected.get("pooler_output") is not None:
        assert_close(found.pooler_output, expected.pooler_output, atol=3e-4, rtol=1e-4)
        losses = [
            x + out.pooler_output.sum() for x, out in zip(losses, (found, expected), strict=True)
        ]
    alone.zero_grad()
    for loss in losses:
        loss.backward()
    assert_mean_gradients(sharded, alone)


@pytest.mark.sweep
def test_every_type_is_right_or_refused():
    on_ranks(2, every_type)


def every_type():
    mesh, rows, column = line(), verdicts.documented(), verdicts.TEXT.index("shard_sequence")
    served = [(x, None) for x in verdicts.TYPES if rows.get(x, [])[column:] == ["yes"]]
    assert len(served) > 25
    encoders = [(x, transformers.AutoModelForTextEncoding) for x in ("t5", "mt5", "umt5")]
    for model_type, auto in served + encoders:
        model = lfattn.patch(tiny(model_type, auto), window=4, max_length=1)
        compare_encoder(model, tokens(37), mesh)
    refused = ("bart", "roformer", "mobilebert", "tapas", "tipsv2_text_model", "vit", "llama")
    for model_type in (x for x in refused if x in verdicts.TYPES):
        with pytest.raises(lfattn.UnsupportedModelError, match="can't shard the sequence"):
            lfattn.shard_sequence(lfattn.patch(tiny(model_type)), mesh)
    with pytest.raises(lfattn.UnsupportedModelError, match='pooling="mean" is not served'):
        lfattn.shard_sequence(lfattn.patch(tiny("bert"), pooling="mean"), mesh)


@pytest.mark.sweep
def test_options_heads_and_bad_input():
    on_ranks(3, three_ranks)


def three_ranks():
    mesh = line()
    options(mesh)
    heads(mesh)
    bad_input(mesh)
    wrapped(mesh)
    memory(mesh)


def options(mesh):
    given = {"global_attention_mask": (torch.arange(100) % 70 == 3).expand(2, -1)}
    packed = {"seq_idx": (torch.arange(100) // 45).expand(2, -1)}
    plain_deberta = {"conv_kernel_size": 0}
    for model_type, config, settings, inputs in (
        ("roberta", {}, {"trained_length": 32, "overlap": 0}, tokens(100) | packed),
        ("bert", {}, {"max_length": "any"}, tokens(100)),
        ("bert", {}, {}, tokens(40)),  # full attention
        ("bert", {}, {"window": 2}, {"input_ids": tokens(4)["input_ids"]}),  # a rank with no token
        (
            "bert",
            {},
            {"window": 80, "dilation": [1, 1, 2, 3], "global_projections": True},
            tokens(100),
        ),
        ("longformer", {}, {}, tokens(100) | given),
        ("deberta-v2", plain_deberta, {"window": 8, "block": 8}, tokens(100) | given),
        ("modernbert", {}, {}, tokens(100)),
    ):
        model = lfattn.patch(tiny(model_type, **config), **{"max_length": 100} | settings)
        compare_encoder(model, inputs, mesh)
    with pytest.warns(UserWarning, match="A sharded sequence has no overlap"):
        model = lfattn.shard_sequence(lfattn.patch(tiny("bert"), trained_length=32), mesh)
    assert model.config.to_dict()["lfattn"]["overlap"] == 0
    with pytest.raises(lfattn.UnsupportedModelError, match="balance=True"):
        lfattn.shard_sequence(lfattn.patch(tiny("bert"), balance=True), mesh)


def heads(mesh):
    inputs = tokens(100)
    by_token = torch.randint(2, (2, 100)).where(torch.arange(100) < 40, -100)  # none on rank 2
    spans = {"start_positions": torch.tensor([3, 90]), "end_positions": torch.tensor([50, 91])}
    for task, labels in (
        ("MaskedLM", {"labels": by_token}),
        ("TokenClassification", {"labels": by_token}),
        ("SequenceClassification", {"labels": torch.tensor([0, 1])}),
        ("QuestionAnswering", spans),
    ):
        alone = tiny("roberta", getattr(transformers, f"AutoModelFor{task}"), **NO_DROPOUT)
        lfattn.patch(alone.train(), window=8, max_length=100)
        sharded = lfattn.shard_sequence(copy.deepcopy(alone), mesh)
        sharded.gradient_checkpointing_enable()
        found, expected = (x(**inputs, **labels) for x in (sharded, alone))
        logits = own(expected[1]) if labels.get("labels") is by_token else expected[1]
        assert_close(found[:2], (expected.loss, logits), atol=3e-4, rtol=1e-4)
        found.loss.backward()
        expected.loss.backward()
        assert_mean_gradients(sharded, alone)
        if task == "MaskedLM":
            compiled = torch.compile(sharded.eval(), backend="aot_eager", fullgraph=True)
            assert_close(compiled(**inputs, **labels).loss, expected.loss)


def bad_input(mesh):
    model = lfattn.patch(tiny("bert", transformers.AutoModelForMaskedLM), max_length=100)
    with pytest.raises(ValueError, match="needs a patched model"):
        lfattn.shard_sequence(tiny("bert") if dist.get_rank() == 1 else model, mesh)
    lfattn.shard_sequence(model, mesh)
    torch.manual_seed(0)
    good = tokens(90) | {"labels": torch.zeros(2, 90, dtype=torch.long)}
    last = torch.arange(90) == 89  # which only the last rank reads
    for change, message in (
        ({"input_ids": good["input_ids"].masked_fill(last, 100)}, "input_ids holds 100"),
        ({"labels": good["labels"].masked_fill(last, 100)}, "labels holds 100"),
        ({"attention_mask": good["attention_mask"][:, 1:]}, "must have shape"),
        ({"output_attentions": True}, "gives no attentions"),
    ):
        with pytest.raises(ValueError, match=message):
            model(**good | change)
        with pytest.raises(ValueError, match="The ranks disagree|On rank 1|" + message):
            model(**good | (change if dist.get_rank() == 1 else {}))
    assert model(**good).loss.isfinite()
    assert lfattn.describe(model).is_sharded
    vectors = torch.full((1, 9, 32), float(dist.get_rank()))
    with pytest.raises(ValueError, match="disagree on inputs_embeds"):
        model(inputs_embeds=vectors)
    layout = lfattn.shard_sequence(lfattn.patch(tiny("layoutlm")), mesh)
    with pytest.raises(IndexError, match="bbox"):
        layout(good["input_ids"], bbox=(5000 * last)[None, :, None].expand(2, -1, 4))
    with pytest.raises(lfattn.UnsupportedModelError, match="layerdrop"):
        lfattn.shard_sequence(lfattn.patch(tiny("flaubert", layerdrop=0.5)), mesh)
    assert lfattn.patch(model)(**good).logits.shape[1] == 90


def wrapped(mesh):
    alone = lfattn.patch(tiny("modernbert", transformers.AutoModelForMaskedLM))
    inputs = tokens(60) | {"labels": torch.randint(50, (2, 60)), "num_items_in_batch": 500}
    inputs["attention_mask"].fill_(1)  # since every token has a label
    adapted = peft.get_peft_model(copy.deepcopy(alone), peft.LoraConfig(target_modules=["Wqkv"]))
    found, expected = lfattn.shard_sequence(adapted, mesh)(**inputs), alone(**inputs)
    assert_close(found[:2], (expected.loss, own(expected.logits)), atol=3e-4, rtol=1e-4)

    holder = torch.nn.Sequential(lfattn.patch(tiny("bert")))
    with pytest.warns(UserWarning, match="A Sequential holds this model"):
        lfattn.shard_sequence(holder[0], mesh)
    assert lfattn.shard_sequence(holder, mesh)(inputs["input_ids"])[0].shape[1] == 60


def memory(mesh):
    """What autograd keeps on a rank is near its share."""

    def kept(model):
        storages = {}

        def note(x):
            stored = (x.to_local() if hasattr(x, "to_local") else x).untyped_storage()
            storages[stored.data_ptr()] = stored
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            model(**inputs)
        weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
        return sum(x.nbytes() for at, x in storages.items() if at not in weights)

    alone, inputs = lfattn.patch(tiny("roberta"), window=64), tokens(3000, 1)
    assert kept(lfattn.shard_sequence(copy.deepcopy(alone), mesh)) < 1.2 * kept(alone) / mesh.size()


@pytest.mark.sweep
def test_the_recipe_gives_the_loss_curve_of_one_process(tmp_path):
    model = tiny("bert", transformers.AutoModelForMaskedLM, **NO_DROPOUT)
    saved(model, tmp_path / "model")
    (tmp_path / "train.txt").write_text(words(700))
    on_ranks(1, train, tmp_path, 1)
    on_ranks(4, train, tmp_path, 2)
    one, four = (json.loads((tmp_path / f"losses-{n}").read_text()) for n in (1, 2))
    assert one[-1] < one[0]
    assert_close(four, one, atol=1e-3, rtol=0)
    inputs = tokens(150)
    logits = [lfattn.from_pretrained(tmp_path / f"out-{n}")(**inputs).logits for n in (1, 2)]
    assert_close(*logits, atol=1e-2, rtol=0)


def train(folder, ranks):
    flags = {
        "model": f"{folder}/model",
        "train": f"{folder}/train.txt",
        "out": f"{folder}/out-{ranks}",
    }
    flags |= {"sequence-ranks": ranks, "length": 150, "window": 16, "batch": 2, "steps": 8}
    arguments = [f"--{name}={x}" for name, x in flags.items()]
    losses = sequence_parallel.main([*arguments, "--learning-rate=3e-3"])
    if dist.get_rank() == 0:
        Path(folder, f"losses-{ranks}").write_text(json.dumps(losses))
