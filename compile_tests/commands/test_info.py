"""Does `lfattn info` say what is missing here, and what a saved folder holds?"""

import json
import re
import shutil

import peft
import pytest
import transformers

import lfattn
from compile_tests.support.models import saved, tiny
from compile_tests.support.tools import ROOT, run_python
from lfattn.tools.cli import main

CHECKPOINTS = ROOT / "compile_tests" / "models" / "checkpoints"
WITHOUT_ANY_COMPILER = """
    import sys
    sys.modules.update(dict.fromkeys(["tvm", "tvm_ffi", "triton"]))  # so they can't be imported
    import torch, lfattn
    from compile_tests.support.models import tiny, tokens
    from lfattn.tools.cli import main
    model = lfattn.patch(tiny("roberta"), window=8)
    model(**tokens(100)).last_hidden_state.sum().backward()
    main(["info"])
    with lfattn.use_backend("triton"):
        main(["info"])
"""


def test_with_everything(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert re.search(r"\| tvm +\| ready", printed)
    assert re.search(r"\| triton +\| for GPUs", printed)
    assert "triton on cpu" not in printed
    assert "torch.compile on the CPU: uses" in printed
    assert "With LFATTN_BACKEND=auto, the cpu uses tvm." in printed


def test_a_named_backend_that_cannot_serve(capsys, monkeypatch):
    monkeypatch.setenv("LFATTN_BACKEND", "triton")
    main(["info"])
    printed = capsys.readouterr().out
    assert "triton on cpu: The triton backend needs a GPU" in printed
    assert "With LFATTN_BACKEND=triton, the cpu uses no backend" in printed


@pytest.mark.sweep
def test_without_tvm_triton_or_a_c_compiler():
    printed = run_python(WITHOUT_ANY_COMPILER, PATH="", CC="no-cc", CXX="no-c++")
    assert re.findall(r"\| (\w+) +\| ready", printed) == ["chunks", "loop", "dense"] * 2
    assert "tvm on cpu: The tvm backend needs TVM, which is not installed. Run pip" in printed
    assert "triton on cpu: The triton backend needs Triton, which is not installed" in printed
    assert "needs a C++ compiler, and found none" in printed
    assert "the cpu uses chunks." in printed


@pytest.fixture
def info(capsys):
    def printed(*arguments):
        capsys.readouterr()
        main(["info", *map(str, arguments)])
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize(
    "folder",
    sorted(x.parent for x in CHECKPOINTS.rglob("model.safetensors") if x.parent.name != "base"),
    ids=lambda x: x.name,
)
def test_a_checkpoint_is_described_as_it_would_load(folder, info, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    config, printed = json.loads((folder / "config.json").read_text()), info(tmp_path)
    version = config["lfattn"]["format_version"]
    assert f"{config['architectures'][0]}, saved patched (lfattn format {version})" in printed
    model = lfattn.from_pretrained(folder)
    name, part = ("text_model: ", model.text_model) if hasattr(model, "text_model") else ("", model)
    assert f"\n{name}{lfattn.describe(part)}\nWeights: none" in printed


@pytest.mark.parametrize("name", ["vit-bare", "whisper-bare"])
def test_images_and_sound_have_no_question(name, info):
    assert "| the first and last |" in info(CHECKPOINTS / "release-2550255" / name)


def test_a_sentence_model(info, tmp_path):
    source = CHECKPOINTS / "release-ad31d17" / "sentence"
    assert "Sentence Transformers model: Transformer, Pooling, Normalize\nBert" in info(source)
    inner = shutil.copytree(source, tmp_path / "0_Transformer")  # as older releases saved them
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 77}')
    modules = [{"type": "sentence_transformers.models.Transformer", "path": inner.name}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert re.search(r"bert, patched.*Truncation: at 77 tokens", info(tmp_path), re.DOTALL)


def test_an_encoder_that_was_patched_within_a_model(info, tmp_path):
    decoder = tiny("bert", transformers.AutoModelForCausalLM, is_decoder=True)
    decoder.config.add_cross_attention = True
    model = transformers.EncoderDecoderModel(encoder=tiny("bert"), decoder=decoder)
    lfattn.patch(model.encoder, window=6)
    model.save_pretrained(tmp_path)
    assert str(lfattn.describe(model)) in info(tmp_path)


def test_adapters(info, tmp_path):
    for name, model in ("plain", tiny("bert")), ("long", lfattn.patch(tiny("bert"), window=6)):
        peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path / name)
    assert "LORA adapter for an unnamed model\nIt records no patch" in info(tmp_path / "plain")
    printed = info(tmp_path / "long")
    assert re.search(r"^LORA adapter for .*\n.*format \d.*\n  window=6,.*max_length='any'", printed)
    assert "Weights: adapter_model.safetensors (0.0 MB)" in printed


def test_unpatched_folders(info, tmp_path):
    printed = info(saved(tiny("bert"), tmp_path / "bert"))
    assert "BertModel, not saved patched\nbert, not patched, up to 66 tokens" in printed
    assert "Truncation: at 66 tokens, by tokenizer_config.json" in printed
    assert "\nmodernbert, not patched\n" in info(saved(tiny("modernbert"), tmp_path / "m"))
    assert "can't patch this 'fnet' model: it has no" in info(saved(tiny("fnet"), tmp_path / "f"))


def test_a_folders_own_code_runs_only_if_trusted(info, tmp_path):
    ran = tmp_path / "ran"
    code = f"open({str(ran)!r}, 'w')\nfrom transformers import BertModel\n"
    (tmp_path / "own.py").write_text(code + "class Own(BertModel): pass")
    config = transformers.BertConfig(architectures=["Own"], auto_map={"AutoModel": "own.Own"})
    config.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="add --trust-remote-code"):
        info(tmp_path)
    assert not ran.exists()
    assert "Own, not saved patched\nbert" in info(tmp_path, "--trust-remote-code")
    assert ran.exists()


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("config.json", "{", r"config.json is damaged: Expecting .* line 1"),
        ("config.json", "[]", "config.json is damaged: it holds a list"),
        ("config.json", {"model_type": "newer"}, "has model_type 'newer'.*upgrade"),
        ("config.json", {"hidden_size": "wide"}, "config.json can't be loaded.*hidden_size"),
        ("config.json", {"lfattn": {"format_version": 99}}, "has format 99.*Upgrade lfattn"),
        ("config.json", {"lfattn": {"format_version": 2}}, "entry in config.json is damaged"),
        ("config.json", {"lfattn": 5}, "entry in config.json is damaged"),
        ("model.safetensors", "cut short", "model.safetensors is damaged"),
        ("modules.json", "[{}]", "modules.json is damaged"),
        ("adapter_config.json", '{"auto_mapping": 5}', "adapter_config.json is damaged"),
    ],
)
def test_a_damaged_folder(info, tmp_path, name, change, message):
    path = shutil.copytree(CHECKPOINTS / "format-2", tmp_path / "saved") / name
    is_text = isinstance(change, str)
    path.write_text(change if is_text else json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SystemExit, match=f"(?s)^lfattn info: .*{message}"):
        info(path.parent)


def test_a_wrong_path(info, tmp_path):
    with pytest.raises(SystemExit, match="There is no folder"):
        info(tmp_path / "missing")
    with pytest.raises(SystemExit, match=r"has no config\.json.*Give a folder"):
        info(tmp_path)
    with pytest.raises(SystemExit, match=r"has no config\.json.*Try .*format-1"):
        info(CHECKPOINTS)


def test_a_missing_shard_is_named(tmp_path):
    lfattn.patch(tiny("bert"), max_length=70).save_pretrained(tmp_path, max_shard_size="20KB")
    (lost := max(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(SystemExit, match=f"lacks {lost.name}"):
        main(["info", str(tmp_path)])
