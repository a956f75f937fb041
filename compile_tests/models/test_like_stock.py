"""Is a patched save a stock one with our entry?"""

import contextlib
import json
import types
from pathlib import Path
from unittest import mock

import huggingface_hub as hub
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification as Classifier

import lfattn
from compile_tests.support.models import tiny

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
        config = json.loads(found["config.json"])
        ours = [name for name, x in config.items() if "lfattn" in f"{name}{x}"]
        found["config.json"] = json.dumps({k: x for k, x in config.items() if k not in ours})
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
