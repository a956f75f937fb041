"""Runs lfattn as if a dependency had renamed one word: each in a fork, with a stale spelling.

Renaming it in our source is the same to us as renaming it in theirs, and also works for C++.
"""

import contextlib
import copy
import importlib.machinery
import os
import re
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import torch
import torch._dynamo
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, BertModel

from compile_tests.support.models import pair_mask, tiny, tokens


def rename(word):
    get_code = importlib.machinery.SourceFileLoader.get_code

    def stale(loader, name):
        if name.partition(".")[0] != "lfattn":
            return get_code(loader, name)
        text = re.sub(rf"\b{word}\b", f"{word}_old", loader.get_source(name))
        return compile(text, loader.path, "exec")

    importlib.machinery.SourceFileLoader.get_code = stale


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return AutoModel.from_pretrained(folder)


def stock():
    model, inputs = tiny("bert"), tokens()
    assert type(reloaded(model)) is BertModel
    assert_close(reloaded(model)(**inputs)[0], model(**inputs)[0])
    model.gradient_checkpointing_enable()
    model.train()(**inputs)[0].sum().backward()


def check(run=lambda model, inputs: model(**inputs)[0], before=lambda model: None, **options):
    """The output and a gradient must be stock's, under the same pattern as a mask."""
    import lfattn

    model, inputs = tiny("bert", num_hidden_layers=1), tokens()
    real, is_global = inputs["attention_mask"].bool(), inputs["input_ids"] % 9 == 0
    plain = copy.deepcopy(model)
    before(model)
    lfattn.patch(model, window=4, **options)
    found = run(model, inputs | {"global_attention_mask": is_global})[real]
    expected = plain(inputs["input_ids"], pair_mask(real, 2, is_global))[0][real]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    if found.requires_grad:
        for out in (found, expected):
            out.sin().sum().backward()
        grads = [x.embeddings.word_embeddings.weight.grad for x in (model, plain)]
        assert_close(*grads, atol=1e-3, rtol=1e-3)


def training():
    check()


def checkpointing():
    def wrap(model):
        forward = model.encoder.forward  # which then gets no keywords, and so needs the scope
        model.encoder.forward = lambda x, **_: checkpoint(forward, x, use_reentrant=False)

    check(before=wrap)


def loading(**options):
    check(lambda model, inputs: reloaded(model)(**inputs)[0].detach(), **options)


def loading_projections():
    loading(global_projections=True)


def pushing():
    import lfattn
    from compile_tests.models.test_like_stock import mock_hub

    with tempfile.TemporaryDirectory() as folder, mock_hub(None, asked := []):
        lfattn.patch(tiny("bert")).save_pretrained(folder, push_to_hub=True)
    assert "model.safetensors" in asked[1][0]


def compiled():
    def run(model, inputs):
        return torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs)[0]

    check(run, unpad=True, global_projections=True)


def wrapped():
    class Sharded(torch.nn.Module):
        """As FSDP's wrapper, which needs a GPU."""

        __module__ = "torch.distributed.fsdp"

        def __init__(self, module):
            super().__init__()
            self._fsdp_wrapped_module = module

        def forward(self, x):
            return self._fsdp_wrapped_module(x)

    def wrap(model):
        table = Sharded(model.embeddings.position_embeddings)
        model.embeddings.position_embeddings = checkpoint_wrapper(table)
        model.pooler = torch.compile(model.pooler, backend="eager")

    check(before=wrap)


def on_a_gpu():
    def run(model, inputs):
        from lfattn.backends.common import capture

        with (
            mock.patch.object(capture, "DEVICES", ("cpu",)),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        ):
            return model(**inputs)[0]

    check(run, lambda model: model.set_attn_implementation("eager"))


def fast_paths():
    from compile_tests.support.efficient_attention import efficient_attention
    from lfattn.core import dispatch
    from lfattn.tools.selftest import Case, Sample, compare

    assert dispatch.allocator(torch.device("cpu"))((2, 3), (1, 2), torch.half).stride() == (1, 2)
    assert callable(dispatch.allocator(torch.device("cuda")))
    sample = Sample(Case(20, (2, 2)))
    for stand_in in (contextlib.nullcontext, efficient_attention):
        with stand_in():
            compare(sample, sample.run("chunks"))


def onnx():
    import lfattn

    class Model(torch.nn.Module):
        def forward(self, x):
            return lfattn.sliding_window(x, x, x, 0)

    x = torch.randn(1, 2, 5, 4)
    assert_close(torch.onnx.export(torch.nn.ReLU().eval(), (x,), verbose=False)(x)[0], x.relu())
    assert_close(torch.onnx.export(Model().eval(), (x,), verbose=False)(x)[0], x)


def backend():
    from compile_tests.support.windowed import both

    (ours, eager), ids = both("mistral"), tokens()["input_ids"]
    assert_close(ours(ids)[0], eager(ids)[0], atol=1e-4, rtol=1e-4)
    assert_close(*(x(ids, output_attentions=True).attentions for x in (ours, eager)))


def outcome(feature):
    """ "right", or the dependency that the error names."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # an older ONNX exporter prints
            globals()[feature]()
    except Exception as error:
        named = re.search(r"This is (\w+) \d\S+, and the last that lfattn was tested", str(error))
        if named is None:
            raise
        return named[1]
    return "right"


def main(trials):
    warnings.simplefilter("ignore")
    for word, *features in (trial.split(",") for trial in trials):
        if os.fork() == 0:
            try:
                rename(word)
                importlib.import_module("lfattn")
                stock()
                print(word, *map(outcome, features), flush=True)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"without {word}")


if __name__ == "__main__":
    main(sys.argv[1:])
