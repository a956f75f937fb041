"""Is an exported model right in each runtime, at other sizes and global counts than were traced?"""

import onnx
import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import lfattn
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import saved, tiny, tokens, words
from compile_tests.support.runtimes import RUNTIMES, onnx_runtime, optimized
from lfattn.tools import cli


def session_of(path, runtime=onnx_runtime, **options):
    model = onnx.load(path)
    assert not model.functions
    assert {x.domain for x in model.graph.node} == {""}
    return runtime(model, **options)


def run(session, inputs):
    return [torch.tensor(x) for x in session({name: x.numpy() for name, x in inputs.items()})]


def example(names, batch, length, count):
    inputs = tokens(length, batch)
    inputs["attention_mask"][:, 0] = 1
    inputs["global_attention_mask"] = (torch.rand(batch, length).argsort(1) < count).long()
    inputs["token_type_ids"] = (torch.arange(length) >= count).long().repeat(batch, 1)
    inputs["seq_idx"] = (torch.arange(length) * 3 // length).repeat(batch, 1)
    return {name: inputs[name] for name in ("input_ids", "attention_mask", *names)}


GIVEN = ["global_attention_mask"]


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model_type, options, names",
    [
        ("bert", {}, ["token_type_ids"]),
        swept("bert", {"window": 8}, GIVEN),
        swept("roberta", {"trained_length": 32}, ["seq_idx"]),
        swept(
            "bert", {"trained_length": 32, "balance": True, "max_length": "any"}, ["token_type_ids"]
        ),
        swept("bert", {"trained_length": 32, "pooling": "mean"}, []),
        swept("roberta", {"window": 8, "pooling": "mean"}, ["seq_idx"]),
        swept("marian", {"max_length": "any"}, []),
        swept("distilbert", {"window": 8, "global_projections": True}, []),
        swept("deberta-v2", {"window": 8, "dilation": [1, 1, 2, 3]}, GIVEN),
        swept("t5", {"window": 8, "unpad": True}, GIVEN),
        swept("modernbert", {}, []),
        swept("longformer", {}, GIVEN),
    ],
)
@torch.no_grad()
def test_export(model_type, options, names, tmp_path):
    model = encoder_of(lfattn.patch(tiny(model_type), **{"max_length": 400} | options))
    traced, path = example(names, 2, 40, 2), tmp_path / "model.onnx"
    shapes = {name: {0: "batch", 1: "length"} for name in traced}
    torch.onnx.export(model, (), path, kwargs=traced, dynamic_shapes=shapes)
    sessions = {runtime.__name__: session_of(path, runtime) for runtime in RUNTIMES}
    if model_type == "bert":
        sessions["fusions alone"] = session_of(path, optimized, opt_level=0)
    for sizes in ((2, 40, 2), (2, 40, 0), (1, 1, 0), (3, 9, 9), (1, 300, 0), (3, 157, 21)):
        inputs = example(names, *sizes)
        real = inputs["attention_mask"].bool()
        found = {name: run(session, inputs)[0][real] for name, session in sessions.items()}
        assert_close(found, dict.fromkeys(found, model(**inputs)[0][real]), atol=3e-4, rtol=0)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_fixed_shapes_survive_the_optimizer(tmp_path):
    model, inputs = lfattn.patch(tiny("bert"), window=8), example(GIVEN, 2, 40, 2)
    torch.onnx.export(model, (), tmp_path / "model.onnx", kwargs=inputs)
    real = inputs["attention_mask"].bool()
    for level in (0, 2):  # For level 1, see the limits in docs/onnx.md.
        found = run(session_of(tmp_path / "model.onnx", optimized, opt_level=level), inputs)[0]
        assert_close(found[real], model(**inputs)[0][real], atol=3e-4, rtol=0)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_a_short_fixed_length_with_a_bias_and_a_row_of_padding(tmp_path):
    model, inputs = lfattn.patch(tiny("mpnet")), tokens(12, 3)
    torch.onnx.export(model, (), tmp_path / "model.onnx", kwargs=inputs)
    inputs["attention_mask"][1] = 0
    found = run(session_of(tmp_path / "model.onnx"), inputs)[0]
    assert_close(found, model(**inputs)[0], atol=3e-4, rtol=0)


@pytest.mark.sweep
@torch.no_grad()
def test_convert(tmp_path, capsys):
    source = saved(tiny("bert", AutoModelForQuestionAnswering).bfloat16(), tmp_path / "source")
    out = tmp_path / "long"
    cli.main(["convert", source, str(out), "--onnx", "--max-length", "300"])
    assert "and gives start_logits, end_logits" in capsys.readouterr().out
    tokenizer = AutoTokenizer.from_pretrained(out)
    inputs = tokenizer([words(5)] * 3, [words(n) for n in (250, 100, 20)], padding=True)
    inputs = inputs.convert_to_tensors("pt")
    expected, real = lfattn.from_pretrained(out).float()(**inputs), inputs["attention_mask"] == 1
    for found, logits in zip(
        run(session_of(out / "model.onnx"), inputs), expected.values(), strict=True
    ):
        assert_close(found[real], logits[real], atol=3e-4, rtol=0)


@pytest.mark.sweep
@torch.no_grad()
def test_a_longformer_head_keeps_its_choice_of_global_tokens(tmp_path):
    model = tiny("longformer", AutoModelForSequenceClassification, num_hidden_layers=1)
    cli.main(["convert", saved(model, tmp_path / "source"), str(tmp_path / "out"), "--onnx"])
    inputs = example(["token_type_ids"], 3, 50, 50)
    (found,) = run(session_of(tmp_path / "out" / "model.onnx"), inputs)
    assert_close(found, model(**inputs).logits, atol=3e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("auto", [None, AutoModelForQuestionAnswering])
def test_the_old_exporter_is_told_what_to_use(auto, tmp_path):
    model = lfattn.patch(tiny("distilbert", auto))
    with pytest.raises(NotImplementedError, match="dynamo=True"):
        torch.onnx.export(model, tuple(tokens().values()), tmp_path / "model.onnx", dynamo=False)
