"""Does what each release stored still give the outputs that it gave then?

Never regenerate a folder in `checkpoints`: users have files like it. Add one for each release.
"""

import json
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import lfattn
from compile_tests.models.sweep import IS_OLDER
from compile_tests.support.models import tiny, words

pytestmark = pytest.mark.filterwarnings("ignore:A text of .* tokens was cut")

STORED = Path(__file__).parent / "checkpoints"
FOLDERS = sorted(x.parent for x in STORED.glob("release-*/*/expected.safetensors"))
PICKLED = [x for x in FOLDERS if "wav2vec2" not in x.name]  # torch can't pickle its weight norm
ADAPTERS = sorted(x.parent for x in STORED.glob("release-*/adapters*/*/adapter_config.json"))
TORCH_ENCODERS = sorted(STORED.glob("release-*/torch/*"))
TEXTS = [" ".join(f"w{i}" for i in range(words)) for words in (90, 30)]


@pytest.fixture(autouse=True)
def _kernel_modes(monkeypatch):
    """Newer transformers leaves this enum on a loaded model. Older ones lack its package."""
    if IS_OLDER:
        monkeypatch.setitem(sys.modules, "kernels._internals.layer.mode", SimpleNamespace(Mode=int))


def name_of(folder):
    return str(folder.relative_to(STORED)).removeprefix("release-")


def load(folder):
    kind = None
    if (file := folder / "config_sentence_transformers.json").exists():
        is_cross = json.loads(file.read_text())["model_type"] == "CrossEncoder"
        kind = CrossEncoder if is_cross else SentenceTransformer
    return lfattn.from_pretrained(folder, model_class=kind)


def patched_part(model):
    return getattr(model, "text_model", model)


def cases(folder):
    """By name, a batch's inputs and what is `expected`, at the `real` tokens if it has those."""
    found = {}
    for key, x in load_file(folder / "expected.safetensors").items():
        case, _, name = key.rpartition(".")
        found.setdefault(case or "long", {})[name] = x
    return found


def short_case(folder):
    """One that the stock model can read."""
    found = cases(folder)
    return found.get("short") or {name: x[:, :60] for name, x in found["long"].items()}


def run(model, case):
    if isinstance(model, CrossEncoder):
        pairs = [(words(first), words(second, 3)) for first, second in case["words"].tolist()]
        return model.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    if isinstance(model, SentenceTransformer):
        texts = [words(count) for count in case["words"].tolist()] if "words" in case else TEXTS
        return model.encode(texts, convert_to_tensor=True)
    inputs = {name: x for name, x in case.items() if name not in ("expected", "real")}
    found = model(**{name: x if x.dim() else x.item() for name, x in inputs.items()})
    if hasattr(found, "end_logits"):
        found = torch.stack([found.start_logits, found.end_logits], 2)
    found = found if isinstance(found, torch.Tensor) else found[0]
    return found[case["real"]] if "real" in case else found


def check(model, folder):
    stored = cases(folder)
    expected = {name: case["expected"] for name, case in stored.items()}
    for has_gradients in (True, False):  # inference takes paths of its own
        with torch.set_grad_enabled(has_gradients):
            found = {name: run(model, case) for name, case in stored.items()}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("folder", FOLDERS, ids=name_of)
def test_a_saved_folder(folder, tmp_path):
    model = load(folder)
    check(model, folder)
    model.save_pretrained(str(tmp_path))
    check(load(tmp_path), folder)


# A pickle also holds transformers' own objects, and ModernBERT's don't exist in its older releases.
# Those also misread the state of Hub kernels that a newer one left on a sentence model, and their
# DINOv2 and T5 attend in other ways.
_NEED_NEWER = ("ad31d17/modernbert", "8d3167e/sentence", "2550255/adapters-t5")
_NEED_NEWER += tuple(f"2550255/{x}" for x in ("cross", "dinov2", "modernbert", "sentence", "t5"))


def opens_here(folder):
    return not (IS_OLDER and name_of(folder).startswith(_NEED_NEWER))


@pytest.mark.parametrize("folder", list(filter(opens_here, PICKLED)), ids=name_of)
def test_a_pickled_model(folder, tmp_path):
    model = torch.load(folder / "model.pickle", weights_only=False)
    check(model, folder)
    assert lfattn.describe(patched_part(model)) == lfattn.describe(patched_part(load(folder)))
    model.save_pretrained(str(tmp_path))
    check(load(tmp_path), folder)
    stock = model, load(folder)
    for each in stock:
        lfattn.unpatch(patched_part(each))
    torch.testing.assert_close(*(run(x, short_case(folder)) for x in stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "folder", [x for x in FOLDERS if (x / "options.json").exists()], ids=name_of
)
def test_a_state_dict(folder, tmp_path):
    """`options.json` is what was passed to `patch`, and `describe` adds that release's defaults."""
    loaded = load(folder)
    options = lfattn.describe(loaded).options
    passed = json.loads((folder / "options.json").read_text().replace("question", "first_text"))
    assert passed == {name: options[name] for name in passed}
    is_wrapper = isinstance(loaded, SentenceTransformer | CrossEncoder)
    limit = loaded.max_seq_length if is_wrapper else None
    weights = load_file(folder / "model.safetensors")
    if "pixel_values" in short_case(folder):  # transformers saves these under other names
        weights = loaded.state_dict()
    lfattn.unpatch(loaded).save_pretrained(str(tmp_path))
    model = (type(loaded) if is_wrapper else type(loaded).from_pretrained)(str(tmp_path))
    assert not lfattn.describe(model).patched
    for parameter in lfattn.patch(model, **options).parameters():
        torch.nn.init.zeros_(parameter)  # so that a weight that isn't loaded shows
    if is_wrapper:
        model.max_seq_length = limit  # no part of a state dict
    inner = model.transformers_model if is_wrapper else model
    assert not inner.load_state_dict(weights, strict=False).unexpected_keys
    check(model, folder)


@pytest.mark.parametrize("folder", TORCH_ENCODERS, ids=name_of)
def test_torchs_own_encoder(folder):
    pickled = torch.load(folder / "model.pickle", weights_only=False)
    check(pickled, folder)
    passed = json.loads((folder / "options.json").read_text())
    for options in (passed, lfattn.describe(pickled).options):
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        model = lfattn.patch(torch.nn.TransformerEncoder(layer, 2).eval(), **options)
        model.load_state_dict(load_file(folder / "state_dict.safetensors"))
        check(model, folder)


@pytest.mark.parametrize("folder", ADAPTERS, ids=name_of)
def test_an_adapter(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)  # where it finds its base model
    models = [load(folder)]
    if opens_here(folder):
        models.append(torch.load(folder / "model.pickle", weights_only=False))
    for model in models:
        check(model, folder)
        model.save_pretrained(str(tmp_path))
        check(load(tmp_path), folder)


def test_every_name_that_a_pickle_may_hold():
    """Of all families, where the stored pickles are of a few."""
    names = [x for file in STORED.glob("*/pickled-names.txt") for x in file.read_text().split()]
    assert names
    assert lfattn.patch  # which imports what any such pickle imports first
    assert all(callable(pkgutil.resolve_name(name)) for name in names)


def test_a_new_setting_needs_a_new_format():
    """And each format needs a folder, which `test_every_format_loads_whole` opens."""
    entry = lfattn.patch(tiny("bert")).config.to_dict()["lfattn"]
    stored = STORED / f"format-{entry['format_version']}" / "config.json"
    assert entry.keys() == json.loads(stored.read_text())["lfattn"].keys()


@pytest.mark.parametrize(
    "folder", [x for x in FOLDERS if (x / "program.pt2").exists()], ids=name_of
)
def test_an_exported_program(folder):
    check(torch.export.load(folder / "program.pt2").module(), folder)
