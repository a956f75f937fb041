"""Are global projections computed for the global rows only, with nothing else changed?"""

import copy

import peft
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import lfattn
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import tiny, tokens
from compile_tests.support.tools import traced
from lfattn.ops import global_rows

LENGTH, LIMIT = 50, 8  # the tiny models' head size


def encoder_with_projections(model_type, **options):
    model = lfattn.patch(tiny(model_type), window=4, global_projections=True, **options)
    for name, weight in model.named_parameters():
        if "_global" in name:
            nn.init.normal_(weight, std=0.25)
    return encoder_of(model).double()


def unfolded(model):
    """A hook on a projection must see every token, so it keeps the fold off."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith("_global"):
            module.register_forward_hook(lambda *_: None)
    return model


def with_globals(*counts):
    mask = torch.stack([torch.randperm(LENGTH) < count for count in counts])
    return tokens(LENGTH, len(counts)) | {"global_attention_mask": mask}


def outcome(model, inputs):
    torch.manual_seed(1)
    out = model(**inputs)[0]
    weights = [x for name, x in model.named_parameters() if "pooler" not in name]
    return out, torch.autograd.grad(out.sin().sum(), [x for x in weights if x.requires_grad])


@pytest.fixture
def folds(monkeypatch):
    counts, fold = [], global_rows.fold
    monkeypatch.setattr(global_rows, "fold", lambda *args: counts.append(args[-1]) or fold(*args))
    return counts


@pytest.mark.parametrize("model_type", ["longformer", "bert", "t5", "mpnet", "clip_text_model"])
@pytest.mark.parametrize("counts", [(0, 0), (1, 0), (3, LIMIT), (LIMIT + 1, 2)])
def test_outputs_and_gradients_with_dropout(model_type, counts, folds):
    model, inputs = encoder_with_projections(model_type).train(), with_globals(*counts)
    inputs["seq_idx"] = (torch.arange(LENGTH) // 20).expand(2, -1)
    expected = outcome(unfolded(model), inputs)
    assert not folds
    assert_close(outcome(model, inputs), expected)
    assert bool(folds) == (max(counts) <= LIMIT)


def test_flops_are_those_of_a_model_without_projections():
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 1026}
    inputs, flops = tokens(1024, 1), {}
    inputs["global_attention_mask"] = torch.arange(1024)[None] < 2
    for model_type in ("longformer", "roberta"):
        model = lfattn.patch(tiny(model_type, **sizes), window=512)
        with FlopCounterMode(display=False) as counter:
            model(**inputs)
        flops[model_type] = counter.get_total_flops()
    assert 1 < flops["longformer"] / flops["roberta"] < 1.01


def test_adapters_and_hooks_still_act(folds):
    model, inputs = encoder_with_projections("bert"), with_globals(2, 1)
    hook = nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook:
        plain = model(**inputs)[0]
    config = peft.LoraConfig(target_modules=["value_global"], init_lora_weights=False)
    assert not torch.allclose(peft.get_peft_model(model, config)(**inputs)[0], plain)
    assert not folds


def test_nan_at_padding_reaches_nothing():
    model, inputs = encoder_with_projections("bert"), with_globals(2, 3)
    real = inputs["attention_mask"].bool()
    vectors = model.get_input_embeddings()(inputs.pop("input_ids"))
    expected = model(inputs_embeds=vectors, **inputs)[0]
    found = model(inputs_embeds=vectors.where(real[..., None], torch.nan), **inputs)[0]
    assert_close(found[real], expected[real])


@pytest.mark.sweep
def test_one_graph_serves_any_number_of_global_tokens(folds):
    model = encoder_with_projections("longformer").train()
    counter = CompileCounterWithBackend("aot_eager")
    compiled, reference = torch.compile(model, backend=counter, fullgraph=True), unfolded(model)
    for counts in ((2, 1), (0, 0), (LIMIT + 5, 1), (LIMIT, 3)):
        inputs = with_globals(*counts)
        folds.clear()
        assert_close(outcome(compiled, inputs), outcome(reference, inputs))
        assert bool(folds) == (max(counts) <= LIMIT)
    assert counter.frame_count == 1


@pytest.mark.sweep
def test_inductor_and_autocast():
    model, inputs = encoder_with_projections("bert").float(), with_globals(2, 1)
    del model.encoder.layer[1]
    expected = outcome(unfolded(model), inputs)
    compiled = torch.compile(model, fullgraph=True)
    assert_close(outcome(compiled, inputs), expected, atol=1e-3, rtol=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(x(**inputs)[0] - expected[0]).norm() for x in (model, unfolded(model))]
    assert errors[0] < 2 * errors[1]


def test_a_rule_bounds_the_count_in_an_exported_program():
    model, inputs = encoder_with_projections("bert"), tokens(LENGTH)
    program = torch.export.export(model, (), inputs)
    calls = [x for x in program.graph.nodes if "lfattn" in str(x.target)]
    assert [x.target for x in calls] == [torch.ops.lfattn.sliding_window.default] * 2
    assert "aten.einsum" in str(program.graph)
    assert_close(program.module()(**inputs)[0], unfolded(model)(**inputs)[0])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_holds_neither_the_count_nor_the_padding():
    model, example = (
        lfattn.patch(tiny("longformer", return_dict=False), unpad=True),
        with_globals(1),
    )
    example["attention_mask"].fill_(1)
    trace, inputs = traced(model, example), with_globals(5)
    real = inputs["attention_mask"].bool()
    assert_close(trace(*inputs.values())[0][real], model(**inputs)[0][real], atol=1e-4, rtol=0)


@pytest.mark.sweep
def test_dynamic_shapes_in_training_with_offloaded_activations():
    model, inputs = encoder_with_projections("longformer").train(), with_globals(2, 1)
    del model.encoder.layer[1]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.autograd.graph.save_on_cpu():
        found = outcome(compiled, inputs)
    assert_close(found, outcome(unfolded(model), inputs))
