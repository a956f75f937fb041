"""Does what each release stored still give the outputs that it gave then?

Never regenerate a folder in `checkpoints`: users have files like it. Add one for each release.
"""

import dataclasses
import json
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import lfattn
from compile_tests.models.sweep import IS_OLDER
from lfattn.hf.patching.entries import FORMAT_VERSION
from lfattn.hf.runtime.settings import Settings
from lfattn.hf.storage import formats

STORED = Path(__file__).parent / "checkpoints"
FOLDERS = sorted(x.parent for x in STORED.glob("release-*/*/expected.safetensors"))
ADAPTERS = sorted(x.parent for x in STORED.glob("release-*/adapters/*/adapter_config.json"))
TEXTS = [" ".join(f"w{i}" for i in range(words)) for words in (90, 30)]


@pytest.fixture(autouse=True)
def _kernel_modes(monkeypatch):
    """Newer transformers leaves this enum on a loaded model. Older ones lack its package."""
    if IS_OLDER:
        monkeypatch.setitem(sys.modules, "kernels._internals.layer.mode", SimpleNamespace(Mode=int))


def name_of(folder):
    return str(folder.relative_to(STORED)).removeprefix("release-")


def load(folder):
    is_sentence_model = (folder / "modules.json").exists()
    kind = SentenceTransformer if is_sentence_model else None
    return lfattn.from_pretrained(folder, model_class=kind)


def patched_part(model):
    return getattr(model, "text_model", model)


def outputs(model, folder, length=None):
    saved = load_file(folder / "expected.safetensors")
    inputs = {name: x[:, :length] for name, x in saved.items() if name != "expected"}
    found = model(**inputs) if inputs else model.encode(TEXTS, convert_to_tensor=True)
    return found if isinstance(found, torch.Tensor) else found[0]


def check(model, folder):
    expected = load_file(folder / "expected.safetensors")["expected"]
    torch.testing.assert_close(outputs(model, folder), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("folder", FOLDERS, ids=name_of)
def test_a_saved_folder(folder, tmp_path):
    model = load(folder)
    check(model, folder)
    model.save_pretrained(str(tmp_path))
    check(load(tmp_path), folder)


# A pickle also holds transformers' own objects, and ModernBERT's don't exist in its older releases.
# Those also misread the state of Hub kernels that a newer one left on the sentence model.
_NEED_NEWER = ("ad31d17/modernbert", "8d3167e/sentence")


@pytest.mark.parametrize(
    "folder",
    [x for x in FOLDERS if not (IS_OLDER and name_of(x) in _NEED_NEWER)],
    ids=name_of,
)
def test_a_pickled_model(folder, tmp_path):
    model = torch.load(folder / "model.pickle", weights_only=False)
    check(model, folder)
    assert lfattn.describe(patched_part(model)) == lfattn.describe(patched_part(load(folder)))
    model.save_pretrained(str(tmp_path))
    check(load(tmp_path), folder)
    stock = model, load(folder)
    for each in stock:
        lfattn.unpatch(patched_part(each))
    torch.testing.assert_close(*(outputs(x, folder, 60) for x in stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("folder", ADAPTERS, ids=name_of)
def test_an_adapter(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)  # where it finds its base model
    for model in (load(folder), torch.load(folder / "model.pickle", weights_only=False)):
        check(model, folder)
        model.save_pretrained(str(tmp_path))
        check(load(tmp_path), folder)


def test_every_name_that_a_pickle_may_hold():
    """Of all families, where the stored pickles are of a few."""
    names = [x for file in STORED.glob("*/pickled-names.txt") for x in file.read_text().split()]
    assert names
    assert all(callable(pkgutil.resolve_name(name)) for name in names)


def test_a_new_setting_needs_a_new_format():
    """And so leaves the released formats' fields as they are."""
    written = {field.name for field in dataclasses.fields(Settings)} | {"depth"}
    assert formats.FIELDS[FORMAT_VERSION] == written
    entry = json.loads((STORED / "release-8d3167e/bert-bare/config.json").read_text())["lfattn"]
    assert formats.FIELDS[2] == entry.keys() - {"format_version"}


@pytest.mark.parametrize(
    "folder", [x for x in FOLDERS if (x / "program.pt2").exists()], ids=name_of
)
def test_an_exported_program(folder):
    check(torch.export.load(folder / "program.pt2").module(), folder)
