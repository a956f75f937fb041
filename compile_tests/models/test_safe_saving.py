"""Does a folder hold the old model or the new, whatever happens to a save or beside it?"""

import contextlib
import errno
import itertools
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModel

import lfattn
from compile_tests.models.test_saving import assert_same, contents
from compile_tests.support.models import tiny, tokens
from lfattn.tools import cli


def a_day_passes(folder):
    for path in folder.rglob("*"):
        os.utime(path, (path.stat().st_mtime - 86400,) * 2)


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
            result = function(*args, **options)
            if next(steps) == step:  # a kill would leave the folder as it is now
                shutil.copytree(folder, tmp_path / f"killed-{step}")
                raise KeyboardInterrupt
            return result

        return run

    left = []
    for step in itertools.count():
        folder, killed, steps = tmp_path / str(step), tmp_path / f"killed-{step}", itertools.count()
        old.save_pretrained(folder, max_shard_size=shards)
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            for owner, name in (
                (Path, "replace"),
                (Path, "unlink"),
                (Path, "write_text"),
                (Path, "write_bytes"),
            ):
                stop = stopping(getattr(owner, name), steps, folder, step)
                stack.enter_context(mock.patch.object(owner, name, stop))
            new.save_pretrained(folder)
        if not killed.exists():
            break
        left.append(which(folder))
        assert not list(folder.glob(".*"))
        a_day_passes(killed)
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


def killed_while_moving(model, folder):
    """A copy of the folder, as it is just before the weights move."""
    replace, killed = Path.replace, folder.with_name("killed")

    def copying(source, target):
        if source.suffix == ".safetensors" and not killed.exists():
            shutil.copytree(folder, killed)
        return replace(source, target)

    with mock.patch.object(Path, "replace", copying):
        model.save_pretrained(folder)
    a_day_passes(killed)
    return killed


@pytest.mark.parametrize("later", ["a stock save", "weights copied in"])
def test_a_killed_save_never_replaces_newer_files(later, tmp_path):
    killed = killed_while_moving(versions("model")[1], tmp_path / "model")
    if later == "a stock save":
        tiny("bert").save_pretrained(killed)
    else:
        (killed / "model.safetensors").write_bytes(b"newer")
    before = (killed / "model.safetensors").read_bytes()
    with pytest.raises((OSError, ValueError)):
        lfattn.from_pretrained(killed)
    versions("adapter")[0].save_pretrained(killed)
    assert (killed / "model.safetensors").read_bytes() == before


def test_a_killed_save_that_cannot_be_finished_says_where_its_files_are(tmp_path):
    new = versions("model")[1]
    killed = killed_while_moving(new, tmp_path / "model")
    (killed / "model.safetensors").write_bytes(b"copied later")
    (killed / "model.safetensors.index.json").write_bytes(b"of an older save")
    versions("model")[0].save_pretrained(killed / ".lfattn-saving-another" / "new")
    with pytest.raises(OSError, match="was killed") as refusal:
        lfattn.from_pretrained(killed)
    old, named = re.search(
        r"delete (.+) and then move the files in (\S+)", str(refusal.value)
    ).groups()
    shutil.copytree(killed, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(OSError, match=r"hidden folder \S+ is missing"):
        lfattn.from_pretrained(tmp_path / "copy")
    for path in old.split():
        Path(path).unlink()
    assert not list(killed.glob("model*"))
    for path in list((killed / named).iterdir()):
        path.replace(killed / path.name)
    assert_same(lfattn.from_pretrained(killed), new)


def test_a_killed_save_is_finished_in_a_subfolder(tmp_path):
    new = versions("model")[1]
    killed = killed_while_moving(new, tmp_path / "model")
    assert_same(lfattn.from_pretrained(tmp_path, subfolder=killed.name), new)


def test_a_killed_save_is_finished_from_a_named_adapters_folder(tmp_path):
    model = peft.get_peft_model(versions("model")[0], peft.LoraConfig(), adapter_name="named")
    killed = killed_while_moving(model, tmp_path / "model")
    versions("adapter")[0].load_adapter(killed / "named", "second")
    assert contents(killed / "named") == contents(tmp_path / "model" / "named")


def test_files_keep_their_permissions(tmp_path):
    old, new = versions("model")
    old.save_pretrained(tmp_path)
    (tmp_path / "config.json").chmod(0o600)
    new.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").stat().st_mode & 0o777 == 0o600


def test_many_that_wait_for_a_killed_save_finish_it_once(tmp_path):
    new = versions("model")[1]
    killed = killed_while_moving(new, tmp_path / "model")
    for trial in range(5):
        folder = shutil.copytree(killed, tmp_path / str(trial))
        with ThreadPoolExecutor(4) as pool:
            # Each finishes the save, and then stops at the class, before it would load anything.
            loads = [pool.submit(lfattn.from_pretrained, folder, model_class=int) for _ in range(4)]
        assert [x.exception() for x in loads if not isinstance(x.exception(), TypeError)] == []
        assert contents(folder) == contents(tmp_path / "model")


def test_saves_at_the_same_time_take_turns(tmp_path):
    models, inputs = versions("model"), tokens()
    outputs = [x(**inputs)[0] for x in models]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            saves = zip(models * 2, ["50GB", "40KB", "30KB", "50GB"], strict=True)
            list(pool.map(lambda x: x[0].save_pretrained(tmp_path, max_shard_size=x[1]), saves))
            found = AutoModel.from_pretrained(tmp_path)(**inputs)[0]
            assert any(torch.equal(found, x) for x in outputs)
            assert not list(tmp_path.glob(".*"))


def test_a_file_system_with_no_locks(tmp_path):
    model = versions("model")[0]
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        model.save_pretrained(tmp_path)
    assert_same(lfattn.from_pretrained(tmp_path), model)


def test_a_read_only_file_stops_the_save(tmp_path):
    (old, new), open_file = versions("model"), Path.open
    old.save_pretrained(tmp_path)
    before = contents(tmp_path)

    def read_only(path, mode="r", *args, **options):
        """The tests may run as root, whom no permission stops."""
        if path == tmp_path / "model.safetensors" and mode[0] != "r":
            raise PermissionError(path)
        return open_file(path, mode, *args, **options)

    with mock.patch.object(Path, "open", read_only), pytest.raises(PermissionError):
        new.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_save_clears_dead_saves_and_leaves_live_ones(tmp_path, capsys):
    model = versions("model")[0]
    model.save_pretrained(tmp_path)
    (tmp_path / ".lfattn-saving-dead/new").mkdir(parents=True)
    cli.main(["info", str(tmp_path)])
    assert ".lfattn-saving-dead is from a save" in capsys.readouterr().out
    a_day_passes(tmp_path)
    (tmp_path / ".lfattn-saving-live").mkdir()
    model.save_pretrained(tmp_path)
    assert [x.name for x in tmp_path.glob(".*")] == [".lfattn-saving-live"]
