"""Does the exact backend train and compile as stock does?"""

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from compile_tests.support.models import VOCABULARY, tokens
from compile_tests.support.windowed import LONG, both, op_calls


def padded(length=LONG):
    inputs = tokens(length)
    return inputs | {"labels": inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)}


def packed(length=LONG):
    documents = torch.randint(7, VOCABULARY, (length,)).tensor_split([5, length // 2])
    return DataCollatorWithFlattening()([{"input_ids": x.tolist()} for x in documents])


def gradient(model, inputs):
    model.zero_grad()
    model.train()(**inputs, use_cache=False).loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def assert_same_gradient(ours, eager, inputs):
    with op_calls() as calls:
        found, expected = gradient(ours, inputs), gradient(eager, inputs)
    assert calls
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("batch", [padded, packed])
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "gpt_oss"])
def test_checkpointing(model_type, use_reentrant, batch):
    ours, eager = both(model_type, AutoModelForCausalLM)
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_gradient(ours, eager, batch())


def test_lora():
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    assert_same_gradient(*map(adapted, both("gemma3_text", AutoModelForCausalLM)), padded())


def test_dropout_draws_anew_and_is_replayed():
    model, inputs = both("mistral", AutoModelForCausalLM, attention_dropout=0.5)[0], padded()

    def seeded(seed):
        torch.manual_seed(seed)
        return gradient(model, inputs)

    first = seeded(0)
    assert not torch.allclose(first, seeded(1), atol=1e-3)
    model.gradient_checkpointing_enable()
    assert_close(seeded(0), first)


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss", "modernbert"])
def test_half_precision_is_as_close_as_eagers(model_type):
    (ours, eager), ids = both(model_type), tokens(LONG)["input_ids"]
    exact = eager(ids)[0]
    for run in (torch.autocast("cpu")(lambda x: x(ids)[0]), lambda x: x.bfloat16()(ids)[0]):
        found, expected = run(ours), run(eager)
        assert found.dtype == expected.dtype
        assert (found - exact).norm() < 2 * (expected - exact).norm()


@pytest.mark.parametrize(
    "model_type, batch", [("gemma3_text", packed), ("gemma2", padded), ("llama4_text", padded)]
)
@pytest.mark.sweep_after_first
# Stock needs this too, for a side effect of the `kernels` package.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_one_graph_trains_at_every_length(model_type, batch):
    ours, eager = both(model_type, AutoModelForCausalLM)
    ours.gradient_checkpointing_enable()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_gradient(compiled, eager, batch(LONG))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (21, 1100):
            assert_same_gradient(compiled, eager, batch(length))


@pytest.mark.sweep
@torch.no_grad()
@pytest.mark.parametrize("model_type", ["gemma3_text", "modernbert"])
def test_inductor_with_no_options(model_type):
    ours, eager = both(model_type)
    compiled = torch.compile(ours, fullgraph=True)
    for at, length in enumerate((LONG, 600, 21, 1100)):
        inputs = tokens(length)
        real = inputs["attention_mask"].bool()
        # torch itself compiles once more, when it first sees the length change.
        with torch.compiler.set_stance("default" if at < 2 else "fail_on_recompile"):
            found = compiled(**inputs)[0]
        assert_close(found[real], eager(**inputs)[0][real], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_export():
    ours, eager = both("gemma2", use_cache=False)
    program = torch.export.export(ours, (), tokens(LONG)).module()
    inputs = tokens(LONG)
    real = inputs["attention_mask"].bool()
    with op_calls() as calls:
        assert_close(program(**inputs)[0][real], eager(**inputs)[0][real], atol=1e-4, rtol=1e-4)
    assert calls
