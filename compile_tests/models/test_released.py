"""Does what each release stored still give the outputs that it gave then?

Never regenerate a folder in `checkpoints`: users have files like it. Add one for each release.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import lfattn
from compile_tests.models.sweep import IS_OLDER

FOLDERS = sorted((Path(__file__).parent / "checkpoints").glob("release-*/*"))
TEXTS = [" ".join(f"w{i}" for i in range(words)) for words in (90, 30)]


def load(folder):
    is_sentence_model = (folder / "modules.json").exists()
    kind = SentenceTransformer if is_sentence_model else None
    return lfattn.from_pretrained(folder, model_class=kind)


def outputs(model, folder, length=None):
    saved = load_file(folder / "expected.safetensors")
    inputs = {name: x[:, :length] for name, x in saved.items() if name != "expected"}
    found = model(**inputs) if inputs else model.encode(TEXTS, convert_to_tensor=True)
    return found if isinstance(found, torch.Tensor) else found[0]


def check(model, folder):
    expected = load_file(folder / "expected.safetensors")["expected"]
    torch.testing.assert_close(outputs(model, folder), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_saved_folder(folder, tmp_path):
    model = load(folder)
    check(model, folder)
    model.save_pretrained(str(tmp_path))
    check(load(tmp_path), folder)


# A pickle also holds transformers' own objects, and ModernBERT's don't exist in its older releases.
@pytest.mark.parametrize(
    "folder",
    [x for x in FOLDERS if not (IS_OLDER and x.name == "modernbert")],
    ids=lambda folder: folder.name,
)
def test_a_pickled_model(folder, tmp_path):
    model = torch.load(folder / "model.pickle", weights_only=False)
    check(model, folder)
    assert lfattn.describe(model) == lfattn.describe(load(folder))
    model.save_pretrained(str(tmp_path))
    check(load(tmp_path), folder)
    stock = [lfattn.unpatch(x) for x in (model, load(folder))]
    torch.testing.assert_close(*(outputs(x, folder, 60) for x in stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("folder", [x for x in FOLDERS if (x / "program.pt2").exists()])
def test_an_exported_program(folder):
    check(torch.export.load(folder / "program.pt2").module(), folder)
