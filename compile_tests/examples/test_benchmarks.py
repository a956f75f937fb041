"""Do the benchmarks run, and refuse to time what is wrong? No test here judges a speed."""

import collections
import copy
import json
import sys

import pytest
import torch
import transformers
from scipy.io import wavfile

import lfattn
from benchmarks import (
    book,
    contenders,
    decoders,
    exported,
    features,
    headline,
    memory,
    models,
    padding,
    portable,
    race,
    rates,
    runtimes,
    scaling,
    shapes,
    speech,
    unserved,
    windowed,
)
from benchmarks.workload import Workload
from compile_tests.support.models import tiny

TINY = Workload(heads=2, length=256, size=16, window=64, globals=2)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(race, "seconds_of", lambda step, device: step() and 1.0)


def test_every_peer_agrees_with_us():
    report = headline.report(headline.measure(TINY, 1))
    for name in ("blocked SDPA", "FlexAttention", "Longformer", "dense mask"):
        assert name in report


def test_speech_scores_a_model_against_its_own_words(tmp_path):
    letters = ["<pad>", "<s>", "</s>", "<unk>", *"|abcdefghijklmnopqrstuvwxyz"]
    (tmp_path / "vocab.json").write_text(json.dumps({x: at for at, x in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    model = tiny("hubert", transformers.AutoModelForCTC, vocab_size=len(letters))
    model.lm_head.bias.detach()[1:4] = -100  # it has no use for the special tokens
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    sound = torch.randint(-9999, 9999, (160_000,), dtype=torch.int16).numpy()
    wavfile.write(tmp_path / "a.wav", 16_000, sound)
    inputs = processor(sound / 2**15, sampling_rate=16_000, return_tensors="pt")
    (words,) = processor.batch_decode(model(**inputs).logits.argmax(2))
    (tmp_path / "text").write_text(
        f"a: {words}\nb: a line that has no file is left out of the recording\n"
    )
    folder = str(tmp_path)
    speech.main([folder, f"{folder}/text", "--model", folder, "--windows", "2", "--out", folder])
    found = json.loads((tmp_path / "speech.json").read_text())["results"]["methods"]
    assert [x["word errors, %"] == 0 for x in found.values()] == [True, True, True, False]


@pytest.mark.sweep
def test_features_and_the_plot(monkeypatch, tmp_path):
    assert "dilation 4" in features.report(features.measure(TINY, 1))
    assert "window 32" in shapes.report(shapes.measure(TINY, 1))
    assert "bfloat16" in portable.report(portable.measure(TINY, 1))
    assert "MiniLM" in rates.report({"any": rates.shares(TINY, 1)})
    monkeypatch.setattr(scaling, "LENGTHS", (64, 128))
    monkeypatch.setattr(scaling, "FLEX", contenders.DENSE_SDPA)
    results = scaling.measure(TINY, 1)
    assert "lfattn loop" in scaling.report(results)
    scaling.draw(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_what_is_wrong_is_not_timed():
    field = race.entries(TINY, [contenders.ours("tvm"), contenders.PLAIN_SDPA])
    assert list(race.race(field, 1)["forward"]) == ["lfattn tvm"]
    with pytest.raises(AssertionError, match="is off by"):
        race.race(race.entries(TINY, [contenders.PLAIN_SDPA._replace(name="lfattn wrong")]), 1)


def test_quick_steps_get_more_turns_and_only_a_peers_fastest_variant(monkeypatch):
    taken = collections.Counter()

    def seconds_of(step, device):
        taken[step()] += 1
        return step() * {1: 0.9, 2: 1.1}.get(taken[step()], 1)

    monkeypatch.setattr(race, "seconds_of", seconds_of)
    steps = [("quick", 0.01), ("peer", 0.2), ("peer", 0.125), ("slow", 3.0)]
    runners = [race.Runner("forward", name, "auto", lambda x=x: x) for name, x in steps]
    monkeypatch.setattr(race, "checked", lambda field: runners)
    medians = race.race(race.entries(TINY, [contenders.PLAIN_SDPA]), 2)["forward"]
    assert medians == pytest.approx({"quick": 0.01, "peer": 0.125, "slow": 3.0})
    assert taken == {0.01: 40, 0.2: 2, 0.125: 8, 3.0: 2}


def test_the_cpu_kernels_scratch_is_less_than_a_query():
    torch.set_num_threads(2)
    peaks = memory.peak_memory(race.entries(Workload(), [contenders.ours("tvm")]))
    query = 12 * 4096 * 64 * 4
    assert query < peaks["forward"]["lfattn tvm"] < 2 * query
    assert 4 * query < peaks["training"]["lfattn tvm"] < 5 * query


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_whole_models():
    # Older transformers builds no ModernBERT with one kind of layer.
    few = {"num_hidden_layers": 2, "vocab_size": 1000, "pad_token_id": 0}
    assert "times the FLOPs" in models.report(models.measure(TINY, 1, **few))
    assert "4096" in book.report(book.measure(TINY, 1))
    assert "half padding, training" in padding.report(padding.measure(TINY, 1))
    assert "MiB" in exported.report(exported.measure(TINY, 1, **few))


@pytest.mark.parametrize("length, count", [(512, 1), (513, 2), (894, 2), (895, 3), (4096, 11)])
def test_stocks_chunks_are_the_fewest_that_overlap_by_a_quarter(length, count):
    chunks = runtimes.chunks_of(torch.arange(length), 512)
    assert chunks.shape == (count, 512)
    assert chunks.unique().tolist() == list(range(length))
    assert (chunks[:-1, -2] + 1 - chunks[1:, 1] >= 128).all()


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_runtimes(monkeypatch):
    # The tests' environment lacks the extra `benchmark`.
    monkeypatch.setitem(sys.modules, "nncf", None)
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    monkeypatch.setitem(sys.modules, "gguf", None)
    stock, document = tiny("bert"), torch.randint(5, 50, (200,))
    result = runtimes.race(stock, lfattn.patch(copy.deepcopy(stock)), document, document, 1)
    assert result["stock's chunks"] > 1
    for whose in ("lfattn", "stock"):
        assert result["routes"][f"{whose}, OpenVINO, float32"]["distance"] < 1e-5
        assert 1e-5 < result["routes"][f"{whose}, ONNX Runtime, int8"]["distance"] < 0.5
    assert "needs nncf" in runtimes.report({"tiny": result})


@pytest.mark.sweep
def test_the_exact_backend(monkeypatch):
    small = {"num_hidden_layers": 2, "intermediate_size": 8}
    assert "decoding" in unserved.report(unserved.measure(TINY, 1, **small))
    assert "head size 256, bfloat16" in decoders.report(decoders.measure(TINY, 1))
    monkeypatch.setattr(windowed, "PEERS", ("sdpa", "eager"))
    result = windowed.measure_one("gpt-oss, a quarter as wide", TINY, 1, [600], **small)
    assert [list(case["seconds"]) for case in result["cases"]] == [["lfattn", "eager"]] * 2
    assert "training" in windowed.report([result])
