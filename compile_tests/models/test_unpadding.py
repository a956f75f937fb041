"""Does `unpad=True` spare the layers the padding, and change nothing at real tokens?"""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForMaskedLM, BertModel
from transformers.masking_utils import create_bidirectional_mask

import lfattn
from compile_tests.support.models import tiny, tokens


def pair(model_type="bert", auto=None, **options):
    stock = tiny(model_type, auto).double()
    return [lfattn.patch(copy.deepcopy(stock), unpad=x, **options) for x in (True, False)]


def batch(*lengths):
    inputs = tokens(max(*lengths, 1), len(lengths))
    inputs["attention_mask"] = (torch.arange(max(*lengths, 1)) < torch.tensor(lengths)[:, None]) * 1
    return inputs


def outcome(model, inputs):
    out = model(**inputs, output_hidden_states=True)
    real = inputs["attention_mask"].bool()
    weights = [x for name, x in model.named_parameters() if "pooler" not in name]
    grads = torch.autograd.grad(out[0][real].sin().sum(), weights)
    return [x[real] for x in (out[0], *out.hidden_states)], grads


@pytest.mark.parametrize("lengths", [(90, 40, 1), (30, 20), (70, 70), (80, 0), (0,), (1,)])
@pytest.mark.parametrize(
    "options", [{}, {"window": 4, "dilation": 2, "global_projections": True, "trained_length": 32}]
)
def test_real_tokens_are_unchanged(lengths, options):
    unpadded, padded = pair("roberta", AutoModelForMaskedLM, **options)
    inputs = batch(*lengths)
    assert_close(outcome(unpadded, inputs), outcome(padded, inputs))


def test_packed_documents_with_padding_between():
    unpadded, padded = pair("modernbert")
    inputs = batch(60, 45) | {"seq_idx": (torch.arange(60) // 20).expand(2, -1)}
    inputs["attention_mask"][:, 15:23] = 0
    assert_close(outcome(unpadded, inputs), outcome(padded, inputs))


def test_half_the_tokens_cost_half():
    flops = []
    for model in pair(window=4):
        with FlopCounterMode(display=False) as counter:
            outcome(model, batch(100, 30, 20))
        flops.append(counter.get_total_flops())
    assert flops[0] < 0.52 * flops[1]


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["modernbert", "deberta-v2", "longformer"])
def test_one_graph_serves_any_padding(model_type):
    unpadded, padded = pair(model_type, max_length=100)
    outcome(unpadded, batch(5))  # transformers can't compile its first hooks for hidden states
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(unpadded, backend=counter, fullgraph=True)
    for lengths in ((90, 40), (90, 90), (3, 90)):
        inputs = batch(*lengths)
        assert_close(outcome(compiled, inputs), outcome(padded, inputs))
    assert counter.frame_count == 1


@pytest.mark.sweep
@pytest.mark.parametrize("backend, fullgraph", [("inductor", True), ("aot_eager", False)])
def test_other_ways_to_compile(backend, fullgraph):
    unpadded, padded = pair(window=4)
    for model in (unpadded, padded):
        del model.encoder.layer[1]
    outcome(unpadded, batch(5))
    compiled = torch.compile(unpadded, backend=backend, fullgraph=fullgraph)
    for count, lengths in enumerate([(50, 20), (50, 30), (7, 50), (50, 50)]):
        inputs = batch(*lengths)
        with torch.compiler.set_stance("fail_on_recompile" if count > 1 else "default"):
            assert_close(outcome(compiled, inputs), outcome(padded, inputs))


@pytest.mark.parametrize("reentrant", [True, False, None])
def test_checkpointing(reentrant):
    def gradients(model):
        model.train()(**inputs)[0][inputs["attention_mask"] == 1].sin().sum().backward()
        return [x.grad for x in model.parameters()]

    stock, inputs = tiny("modernbert").double(), batch(50, 20)
    model = copy.deepcopy(stock)
    if reentrant is None:
        model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(lfattn.patch(model, unpad=True)), gradients(lfattn.patch(stock)))


def test_it_is_kept_and_undone(tmp_path):
    model, inputs = lfattn.patch(tiny("bert"), unpad=True), batch(50, 20)
    model.save_pretrained(tmp_path)
    for again in (lfattn.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))):
        assert lfattn.describe(again).unpad
        assert not again(**inputs)[0][1, 20:].any()
    assert lfattn.describe(model).options["unpad"]
    assert lfattn.patch(model, unpad=False)(**inputs)[0][1, 20:].all()


def test_what_would_change_is_refused():
    class Mixing(nn.Module):
        def forward(self, x):
            return x + x.mean(1, keepdim=True)

    with pytest.raises(lfattn.UnsupportedModelError, match="blocks' edges"):
        lfattn.patch(tiny("bert"), layers={1: {"block": 4}}, unpad=True)
    with pytest.raises(lfattn.UnsupportedModelError, match="chunk_size_feed_forward"):
        lfattn.patch(tiny("bert", chunk_size_feed_forward=2), unpad=True)
    model = tiny("bert")
    model.encoder.layer[0].intermediate.intermediate_act_fn = Mixing()
    with pytest.raises(lfattn.UnsupportedModelError, match=r"with unpad=True.*differs"):
        lfattn.patch(model, unpad=True)
    assert not lfattn.describe(model).patched


def test_a_forward_that_runs_the_layers_itself_is_refused():
    class Own(BertModel):
        def forward(self, input_ids, attention_mask=None):
            hidden = self.embeddings(input_ids)
            return self.encoder(
                hidden, create_bidirectional_mask(self.config, hidden, attention_mask)
            )

    with pytest.raises(lfattn.UnsupportedModelError, match="its forward is not transformers' own"):
        lfattn.patch(Own(tiny("bert").config), unpad=True)


def test_code_within_a_layer_may_not_go_by_example():
    model, steer = lfattn.patch(tiny("bert"), unpad=True), torch.randn(2, 1, 32)
    model.encoder.layer[0].output.register_forward_hook(lambda module, args, out: out + steer)
    with pytest.raises(ValueError, match="goes by example"):
        model(**batch(20, 9))


def test_router_logits_keep_their_shape():
    model = lfattn.patch(tiny("openai_privacy_filter"), unpad=True)
    assert len(model(**batch(20, 9), output_router_logits=True).router_logits[0]) == 40
