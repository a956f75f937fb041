"""Does a model give on a GPU, patched or with the exact backend, what it gives on the CPU?"""

import copy

import pytest
import torch

import lfattn
from compile_tests.support.backends import DEVICE, SUBJECTS
from compile_tests.support.models import VOCABULARY, tiny
from compile_tests.support.tools import backends_used
from compile_tests.support.windowed import both

FIRST, SEPARATOR, QUESTION = 3, 4, 9
LONG = 700 if DEVICE == "cuda" else 90  # the tiny models were built for about 64 tokens
LENGTHS = {"short": (40, 33), "uneven": (LONG, 20, LONG - 15), "pair": (LONG,)}


def batch(kind, config):
    lengths = torch.tensor(LENGTHS[kind])[:, None]
    position = torch.arange(int(lengths.max())).expand(len(lengths), -1)
    ids = torch.randint(7, VOCABULARY, position.shape)
    ids[position == 0], ids[position == lengths - 1] = FIRST, SEPARATOR
    ids[position >= lengths] = config.pad_token_id or 0
    inputs = {"input_ids": ids, "attention_mask": (position < lengths).long()}
    if kind == "pair":
        ids[:, QUESTION] = SEPARATOR
        if config.model_type == "bert":
            inputs["token_type_ids"] = (position > QUESTION).long()
    return inputs


@pytest.mark.parametrize("model_type", ["bert", "roberta", "modernbert"])
def test_a_bare_patch_gives_the_cpus_outputs(model_type):
    stock = tiny(model_type, sep_token_id=SEPARATOR, eos_token_id=SEPARATOR)
    model, on_cpu = lfattn.patch(copy.deepcopy(stock).to(DEVICE)), lfattn.patch(stock)
    for kind in LENGTHS:
        inputs = batch(kind, stock.config)
        with torch.no_grad(), lfattn.use_backend("dense"):
            expected = on_cpu(**inputs)[0]
        with (
            torch.no_grad(),
            SUBJECTS["triton"].stand_in(),
            lfattn.use_backend("auto" if DEVICE == "cuda" else "triton"),
            backends_used() as used,
        ):
            found = model(**{name: x.to(DEVICE) for name, x in inputs.items()})[0].cpu()
        real = inputs["attention_mask"].bool()
        torch.testing.assert_close(found[real], expected[real], atol=1e-4, rtol=1e-4)
        assert kind == "short" or set(used) == {"triton"}


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "gpt_oss", "modernbert"])
def test_the_exact_backend_gives_eagers_outputs_and_gradients(model_type):
    ours, eager = both(model_type)
    inputs = batch("uneven", eager.config)
    real = inputs["attention_mask"].bool()

    def outcome(model, device):
        out = model.to(device)(**{name: x.to(device) for name, x in inputs.items()})[0].cpu()[real]
        table = model.get_input_embeddings().weight
        return out, torch.autograd.grad(out.sin().sum(), table)[0].cpu()

    with (
        SUBJECTS["triton"].stand_in(),
        lfattn.use_backend("auto" if DEVICE == "cuda" else "triton"),
        backends_used() as used,
    ):
        found = outcome(ours, DEVICE)
    for x, expected in zip(found, outcome(eager, "cpu"), strict=True):
        assert (x - expected).norm() < 1e-4 * expected.norm()
    assert set(used) == {"triton"}
