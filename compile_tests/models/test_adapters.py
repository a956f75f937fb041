"""Does each adapter run on the patch that it was trained on?"""

import warnings

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

import lfattn
from compile_tests.support.models import saved, tiny, tokens, words

PATCHES = {"plain": None, "long": {"window": 8}, "narrow": {"window": 2}}


def lora(**options):
    return peft.LoraConfig(init_lora_weights=False, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By name, an adapter's folder and a check that a model gives its outputs."""
    found, inputs = {}, tokens(50)
    for seed, (name, options) in enumerate(PATCHES.items()):
        model = tiny("bert") if options is None else lfattn.patch(tiny("bert"), **options)
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, lora()).eval()
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        expected = model(**inputs)[0]
        found[name] = str(folder), lambda x, y=expected: assert_close(x.eval()(**inputs)[0], y)
    return found


def by_peft(folder):
    return peft.PeftModel.from_pretrained(tiny("bert"), folder)


def by_transformers(folder):
    (model := tiny("bert")).load_adapter(folder)
    return model


REPLACEMENTS = {
    "an existing name": (by_peft, lambda x, path: x.load_adapter(path, "default")),
    "PEFT's hot swap": (by_peft, lambda x, path: hotswap_adapter(x, path, "default", "cpu")),
    "transformers' hot swap": (
        by_transformers,
        lambda x, y: x.load_adapter(y, "default", hotswap=True),
    ),
}


@pytest.mark.parametrize("load, replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_weights_that_replace_others_bring_their_patch(trained, load, replace):
    model = load(trained["plain"][0])
    for name in ("plain", "long", "narrow", "plain"):
        replace(model, trained[name][0])
        trained[name][1](model)


@pytest.mark.filterwarnings("error:.*was trained")
@pytest.mark.parametrize("load", [by_peft, by_transformers])
@pytest.mark.parametrize("first", ["plain", "narrow"])
def test_the_patch_follows_the_active_adapter(trained, load, first, tmp_path):
    model = load(trained[first][0])
    model.load_adapter(trained["long"][0], "second")
    (active,) = model.active_adapters if load is by_peft else model.active_adapters()
    trained[first if active == "default" else "long"][1](model)
    for name, origin in (("second", "long"), ("default", first)) * 2:
        model.set_adapter(name)
        trained[origin][1](model)
        model.save_pretrained(tmp_path / name)
        within = "second" if (name, load) == ("second", by_peft) else ""
        trained[origin][1](by_peft(tmp_path / name / within))


def test_adapters_that_one_model_cannot_serve_together(trained, tmp_path):
    model = by_transformers(trained["narrow"][0])
    model.load_adapter(trained["long"][0], "second")
    model.set_adapter("default")
    with pytest.raises(ValueError, match="Activate only one of them"):
        model.set_adapter(["default", "second"])
    trained["narrow"][1](model)

    base = lfattn.patch(tiny("bert"), global_projections=True)
    peft.get_peft_model(base, lora()).save_pretrained(tmp_path)
    model = by_peft(trained["narrow"][0])
    with pytest.raises(ValueError, match="Load each adapter on a stock model of its own"):
        model.load_adapter(tmp_path, "second")
    assert list(model.peft_config) == ["default"]
    trained["narrow"][1](model)


# Only a call of the model finds these out. A merge is refused at once.
SWITCHES = {
    "through the tuner": lambda x: x.base_model.set_adapter("second"),
    "the other deleted": lambda x: x.delete_adapter("default"),
    "in a mixed batch": lambda x: x.eval()(**tokens(), adapter_names=["default", "second"]),
}
USES = SWITCHES | {
    "merged": lambda x: x.merge_adapter(["second"]),
    "merged for good": lambda x: x.merge_and_unload(adapter_names=["second"]),
    "in a mix": lambda x: x.add_weighted_adapter(["second"], [1.0], "mix"),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("first", ["plain", "narrow"])
def test_an_adapter_that_is_used_without_its_patch(trained, first, use):
    model = by_peft(trained[first][0])
    model.load_adapter(trained["long"][0], "second")
    with pytest.raises(ValueError, match=r"Call model.set_adapter\('second'\)"):
        use(model)
        model(**tokens())
    model.set_adapter("second")
    trained["long"][1](model)


@pytest.mark.parametrize("use", SWITCHES.values(), ids=SWITCHES)
@pytest.mark.parametrize("first", ["plain", "narrow"])
def test_compiled_code_checks_its_adapters_too(trained, first, use):
    model = by_peft(trained[first][0])
    model.load_adapter(trained["long"][0], "second")
    trained[first][1](torch.compile(model, backend="eager", fullgraph=True))
    compiled = torch.compile(model, backend="eager")
    trained[first][1](compiled)
    with pytest.raises(ValueError, match=r"Call model.set_adapter\('second'\)"):
        use(compiled)
        compiled(**tokens(50))
    model.set_adapter("second")
    trained["long"][1](compiled)


def test_another_adapter_is_never_merged_into_weights_that_outlast_it(trained):
    model = by_peft(trained["narrow"][0])
    model.load_adapter(trained["long"][0], "second")
    with pytest.raises(ValueError, match=r"Call model.set_adapter\('second'\)"):
        model.merge_adapter(["second"])
    model.merge_adapter()
    trained["narrow"][1](model.unload())


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base_model, self.bert = "a name", tiny("bert")


HOLDERS = {
    "a head": (lambda: tiny("bert", AutoModelForSequenceClassification), "bert", "query"),
    "a user's module": (Embedder, "bert", "query"),
    "an encoder-decoder": (lambda: tiny("bart", AutoModelForSeq2SeqLM), "model.encoder", "q_proj"),
}


@pytest.mark.parametrize("build, encoder, target", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("first", [None, {"window": 2}])
def test_an_encoder_that_is_called_alone_checks_its_adapters_too(
    first, build, encoder, target, tmp_path
):
    def adapted(options):
        model = lfattn.patch(build(), **options) if options else build()
        torch.manual_seed(0)
        return peft.get_peft_model(model, lora(target_modules=[target])).eval()

    def encoded(model):
        return model.get_base_model().get_submodule(encoder)(**inputs)[0]

    inputs, trained, model = tokens(), adapted({"window": 8}), adapted(first)
    trained.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "second")
    model.delete_adapter("default")
    with pytest.raises(ValueError, match=r"Call model.set_adapter\('second'\)"):
        encoded(model)
    model.set_adapter("second")
    assert_close(encoded(model.eval()), encoded(trained))


def test_an_adapter_that_only_later_layers_hold_is_checked(trained, tmp_path):
    base = lfattn.patch(tiny("bert"), window=8)
    peft.get_peft_model(base, lora(layers_to_transform=[1])).save_pretrained(tmp_path)
    model = by_transformers(trained["narrow"][0])
    model.load_adapter(str(tmp_path), "second")
    model.set_adapter("default")
    model.delete_adapter("default")
    with pytest.raises(ValueError, match=r"Call model.set_adapter\('second'\)"):
        model(**tokens())


def patched_with(separator, rule="question"):
    model = tiny("bert")
    model.config.eos_token_id = separator
    return lfattn.patch(model, window=4, global_tokens=rule)


def test_an_adapter_brings_the_separator_that_it_was_trained_with(tmp_path):
    ids = torch.arange(10, 50)[None]
    ids[0, 8] = 7
    model = peft.get_peft_model(patched_with(7), lora()).eval()
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="trained under other lfattn settings"):
        loaded = peft.PeftModel.from_pretrained(patched_with(2), tmp_path)
    assert_close(loaded(input_ids=ids)[0], model(input_ids=ids)[0])


@pytest.mark.filterwarnings("error:.*was trained")
def test_a_separator_that_is_never_read_keeps_no_adapters_apart(tmp_path):
    ids = torch.arange(10, 50).repeat(2, 1)
    ids[:, [8, -1]] = 3
    told = peft.get_peft_model(patched_with(3, "ends"), lora()).eval()
    told.save_pretrained(tmp_path)
    model = peft.get_peft_model(patched_with(None, "ends"), lora())
    model.load_adapter(tmp_path, "told")
    mixed = model.eval()(input_ids=ids, adapter_names=["default", "told"])[0]
    assert_close(mixed[1], told(input_ids=ids)[0][1])


def test_a_mixed_model_takes_a_second_adapter(trained):
    model = peft.PeftMixedModel.from_pretrained(tiny("bert"), trained["long"][0])
    model.load_adapter(trained["long"][0], "second")
    model.set_adapter("second")
    trained["long"][1](model)


@pytest.mark.parametrize("steps", [["merge_and_unload"], ["merge_adapter", "unload"]], ids=" ".join)
def test_a_merged_adapters_patch_is_the_models_own(trained, steps):
    model = by_peft(trained["long"][0])
    *_, merged = (getattr(model, step)() for step in steps)
    assert lfattn.describe(peft.PeftModel.from_pretrained(merged, trained["plain"][0])).patched


@pytest.mark.filterwarnings("ignore:.*was trained")
@pytest.mark.parametrize("options", [None, {"window": 2}])
def test_unloading_gives_back_the_model_that_was_passed_in(trained, options):
    base, inputs = lfattn.patch(tiny("bert"), **options) if options else tiny("bert"), tokens(50)
    expected = base(**inputs)[0]
    model = peft.PeftModel.from_pretrained(base, trained["long"][0])
    trained["long"][1](model)
    assert_close(model.unload()(**inputs)[0], expected)


def test_deleting_the_last_adapter_takes_its_patch_off(trained):
    model, inputs = by_transformers(trained["long"][0]), tokens(50)
    model.load_adapter(trained["long"][0], "second")
    model.delete_adapter("default")
    trained["long"][1](model)
    model.delete_adapter("second")
    assert not lfattn.describe(model).patched
    assert_close(model(**inputs)[0], tiny("bert")(**inputs)[0])


def test_an_adapter_never_drops_the_models_own_global_projections(trained):
    model, inputs = lfattn.patch(tiny("bert"), window=8, global_projections=True), tokens(50)
    torch.nn.init.normal_(model.encoder.layer[0].attention.self.value_global.weight)
    expected = model(**inputs)[0]
    with pytest.raises(ValueError, match="only some have global projections"):
        peft.PeftModel.from_pretrained(model, trained["narrow"][0])
    assert_close(model(**inputs)[0], expected)


@pytest.mark.filterwarnings("ignore:.*was trained")
def test_global_projections_that_an_adapter_brought_go_with_it(tmp_path):
    base = lfattn.patch(tiny("bert"), global_projections=True)
    peft.get_peft_model(base, lora()).save_pretrained(tmp_path)
    model, inputs = lfattn.patch(tiny("bert"), window=8), tokens(50)
    expected = model(**inputs)[0]
    assert_close(peft.PeftModel.from_pretrained(model, tmp_path).unload()(**inputs)[0], expected)


def test_patching_again_takes_along_the_active_adapter_only(trained, tmp_path):
    model = by_peft(trained["long"][0])
    model.add_adapter("new", lora())
    model.set_adapter("new")
    lfattn.patch(model, window=2).save_pretrained(tmp_path)
    trained["long"][1](by_peft(tmp_path))
    assert lfattn.describe(by_peft(tmp_path / "new")).options["window"] == 2
    model.set_adapter("default")
    trained["long"][1](model)


def test_a_plain_adapter_takes_the_patch_that_the_user_gave_the_model(trained, tmp_path):
    model = peft.PeftModel.from_pretrained(
        lfattn.patch(tiny("bert"), window=6), trained["plain"][0]
    )
    model.load_adapter(trained["long"][0], "second")
    model.set_adapter("second")
    model.load_adapter(trained["plain"][0], "third")
    model.save_pretrained(tmp_path)
    for name, within in (("default", ""), ("third", "third")):
        model.set_adapter(name)
        for each in (model, by_peft(tmp_path / within)):
            assert lfattn.describe(each).options["window"] == 6


def test_weights_that_do_not_fit_leave_no_patch(trained, tmp_path):
    wide = peft.get_peft_model(lfattn.patch(tiny("bert")), peft.LoraConfig(r=3))
    wide.save_pretrained(tmp_path)
    model = by_peft(trained["plain"][0])
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_adapter(tmp_path, "default")
    trained["plain"][1](model)


@pytest.mark.parametrize("merges", [False, True])
def test_a_sentence_model_reads_as_far_as_its_adapter(merges, tmp_path):
    base, text = saved(tiny("bert"), tmp_path / "base"), words(100)
    long = lfattn.patch(SentenceTransformer(base), max_length=128)
    long.add_adapter(lora())
    long.save(adapter := str(tmp_path / "adapter"), create_model_card=False)
    model = SentenceTransformer(base)
    if merges:
        adapted = peft.PeftModel.from_pretrained(model.transformers_model, adapter)
        model[0].model = adapted.merge_and_unload()
        model.save(str(tmp_path / "merged"), create_model_card=False)
        model = SentenceTransformer(str(tmp_path / "merged"))
    else:
        model.load_adapter(adapter)
    assert model.max_seq_length == 128
    assert_close(model.encode(text), long.encode(text), atol=1e-4, rtol=0)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.config = tiny("bert"), {"model_type": "own"}

    def forward(self, **inputs):
        return self.encoder(**inputs)


def test_adapters_on_a_module_of_ones_own(tmp_path):
    def config():
        return peft.LoraConfig(target_modules=["query"], init_lora_weights=False)

    model, inputs = peft.get_peft_model(lfattn.patch(Tagger(), window=8), config()), tokens()
    expected = model.eval()(**inputs)[0]
    model.add_adapter("new", config())
    model.set_adapter("new")
    lfattn.patch(model, window=2)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(Tagger(), tmp_path)
    again.load_adapter(tmp_path, "default", is_trainable=True)  # as Trainer does to resume
    assert_close(again.eval()(**inputs)[0], expected)


@pytest.mark.parametrize("load", [by_peft, by_transformers])
def test_unpatching_takes_along_the_active_adapter_only(trained, load, tmp_path):
    model = load(trained["long"][0])
    model.load_adapter(trained["long"][0], "second")
    model.set_adapter("default")
    lfattn.unpatch(model).save_pretrained(tmp_path)
    assert not lfattn.describe(by_peft(tmp_path)).patched
    model.set_adapter("second")
    model.save_pretrained(tmp_path)
    trained["long"][1](by_peft(tmp_path / ("second" if load is by_peft else "")))


@pytest.mark.parametrize("origin", ["plain", "long"])
def test_a_mix_of_adapters_is_on_the_models_patch(trained, origin, tmp_path):
    model = lfattn.patch(by_peft(trained[origin][0]), window=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*was trained")
        model.add_weighted_adapter(["default"], [0.5], "mix", combination_type="linear")
    model.save_pretrained(tmp_path)
    assert lfattn.describe(by_peft(tmp_path / "mix")).options["window"] == 2
