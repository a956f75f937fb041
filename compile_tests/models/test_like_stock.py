"""Is a patched save a stock one with our entry, and under any fault at least as safe?"""

import contextlib
import itertools
import json
import shutil
import types
from pathlib import Path
from unittest import mock

import filelock
import huggingface_hub as hub
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel
from transformers import AutoModelForSequenceClassification as Classifier

import lfattn
from compile_tests.support.models import tiny, tokens
from lfattn.hf.patching import entries
from lfattn.hf.storage import staging, stub
from lfattn.tools import cli

LABELS = {"id2label": {at: f"class{at}" for at in range(12)}}
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "max_shard_size": st.just("30KB"),
        "variant": st.just("fp32"),
        "is_main_process": st.just(True),
        "push_to_hub": st.booleans(),
        "repo_id": st.just("me/other"),
        "visibility": st.just("private"),
        "token": st.just("made-up"),
        "commit_message": st.just("Add"),
        "create_pr": st.just(True),
    },
)
FAULTS = st.sampled_from([None, None, "weights", "create_repo", "card", "create_commit"])
FOLDERS = st.sampled_from(["new", "nested", "with other files", "a file"])


def files_in(folder):
    """Our entry aside. JSON keeps its order, which for labels matters."""
    found = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    found.pop("configuration_lfattn.py", None)
    with contextlib.suppress(KeyError):
        entries.remove(config := json.loads(found["config.json"]))
        stub.remove(config)
        found["config.json"] = json.dumps(config)
    return found


@contextlib.contextmanager
def mock_hub(fault, asked):
    def step(name, result):
        def run(*args, **options):
            if fault == name:
                raise ConnectionError(name)
            return result(*args, **options)

        return run

    def create_repo(api, repo_id, **options):
        asked.append((repo_id, options))
        return types.SimpleNamespace(repo_id=repo_id)

    def create_commit(api, operations, **options):
        uploaded = {x.path_in_repo: Path(x.path_or_fileobj) for x in operations}
        here = files_in(uploaded["config.json"].parent)
        asked.append(({name: x for name, x in here.items() if name in uploaded}, options))
        saved = json.loads(uploaded["config.json"].read_text())
        assert ("configuration_lfattn.py" in uploaded) == ("lfattn" in saved)

    def no_card(*_, **__):
        raise hub.errors.EntryNotFoundError("no card")

    with (
        mock.patch.object(hub.HfApi, "create_repo", step("create_repo", create_repo)),
        mock.patch.object(hub.HfApi, "create_commit", step("create_commit", create_commit)),
        mock.patch.object(hub.ModelCard, "load", step("card", no_card)),
        mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("full"))
        if fault == "weights"
        else contextlib.nullcontext(),
    ):
        yield


def test_the_same_files_uploads_and_errors(tmp_path_factory):
    stock = tiny("bert", Classifier, **LABELS)
    patched = lfattn.patch(tiny("bert", Classifier, **LABELS), window=4, max_length=1)

    def outcome(model, options, fault, kind):
        root, asked, error = tmp_path_factory.mktemp("save"), [], None
        folder = root / "deeper/model" if kind == "nested" else root / "model"
        if kind == "a file":
            folder.write_text("mine")
        elif kind == "with other files":
            (folder / "notes").mkdir(parents=True)
            (folder / "notes/private.txt").write_text("mine")
        with mock_hub(fault, asked):
            try:
                model.save_pretrained(folder, **options)
            except OSError as caught:
                error = repr(caught)
        return error, asked, files_in(root if kind == "a file" else folder)

    @settings(max_examples=settings().max_examples // 2)
    @given(OPTIONS, FAULTS, FOLDERS)
    def check(options, fault, kind):
        arguments = options, fault, kind
        expected, found = outcome(stock, *arguments), outcome(patched, *arguments)
        if expected[0] is None:
            assert found == expected
        else:
            assert found[0] == expected[0]
            # Of a save whose weights failed, stock keeps a config that loads nothing.
            useless = {"config.json"} if fault == "weights" else set()
            assert {k: x for k, x in expected[2].items() if k not in useless}.items() <= found[
                2
            ].items()

    check()


def versions(kind):
    """An old and a new model, whose weights and patches both differ."""
    old, new = (lfattn.patch(tiny("bert"), window=x, max_length=1) for x in (8, 2))
    if kind == "adapter":
        lora = {"init_lora_weights": False}
        return [
            peft.get_peft_model(x, peft.LoraConfig(r=r, **lora)) for r, x in ((2, old), (3, new))
        ]
    torch.nn.init.normal_(new.embeddings.word_embeddings.weight)
    return old, new


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "kind, shards", [("model", "50GB"), ("model", "40KB"), ("adapter", "50GB")]
)
def test_interrupted_or_killed_after_any_step(kind, shards, tmp_path):
    (old, new), inputs = versions(kind), tokens()
    outputs = [x.eval()(**inputs)[0] for x in (old, new)]

    def which(folder):
        if kind == "adapter":
            found = peft.PeftModel.from_pretrained(tiny("bert"), folder)(**inputs)[0]
        else:
            found = AutoModel.from_pretrained(folder)(**inputs)[0]
        return [torch.equal(found, x) for x in outputs].index(True)

    def stopping(function, steps, folder, step):
        def run(*args, **options):
            function(*args, **options)
            if next(steps) == step:  # a kill would leave the folder as it is now
                shutil.copytree(folder, tmp_path / f"killed-{step}")
                raise KeyboardInterrupt

        return run

    left = []
    for step in itertools.count():
        folder, killed, steps = tmp_path / str(step), tmp_path / f"killed-{step}", itertools.count()
        old.save_pretrained(folder, max_shard_size=shards)
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            for owner, name in (
                (Path, "replace"),
                (Path, "unlink"),
                (Path, "touch"),
                (Path, "write_bytes"),
            ):
                stop = stopping(getattr(owner, name), steps, folder, step)
                stack.enter_context(mock.patch.object(owner, name, stop))
            new.save_pretrained(folder)
        if not killed.exists():
            break
        left.append(which(folder))
        if any(x.read_text().startswith("A save was killed") for x in killed.glob("*config.json")):
            with pytest.raises((OSError, ValueError)):
                which(killed)
            with contextlib.suppress(OSError, ValueError):  # a tiny adapter names no base model
                lfattn.from_pretrained(killed)
        assert which(killed) <= left[-1]
        new.save_pretrained(killed)
        assert which(killed) == 1
        assert not list(killed.glob(".*"))
    assert left == sorted(left) and {*left} == {0, 1}


def test_a_save_clears_dead_saves_and_leaves_live_ones(tmp_path, capsys):
    model = lfattn.patch(tiny("bert"), max_length=1)
    model.save_pretrained(tmp_path)
    for name in ("dead/lock", "dead/new/model.safetensors", "older/new/model.safetensors"):
        (path := tmp_path / f"{staging.PREFIX}{name}").parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    cli.main(["info", str(tmp_path)])
    assert f"{staging.PREFIX}dead is from a save" in capsys.readouterr().out
    (live := tmp_path / f"{staging.PREFIX}live").mkdir()
    with filelock.FileLock(live / "lock"):
        model.save_pretrained(tmp_path)
        assert [x.name for x in tmp_path.glob(".*")] == [f"{staging.PREFIX}live"]
