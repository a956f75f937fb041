"""Is every encoder type served rightly or refused, as the docs' table says?"""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

import lfattn
from compile_tests.models import sweep, sweep_media, verdicts
from compile_tests.support.tools import OnEachCall

DOCUMENTED = verdicts.documented()
SERVED = [name for name in verdicts.TYPES if isinstance(DOCUMENTED.get(name), list)]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:window .* is wider")
@pytest.mark.parametrize("model_type", SERVED)
def test_served(model_type):
    documented, found = DOCUMENTED[model_type], verdicts.verdict(model_type)
    if verdicts.IS_PAGES_RELEASE or model_type in verdicts.FAMILIES:
        assert isinstance(found, list), found
    if verdicts.IS_PAGES_RELEASE:
        assert found == documented
    elif (
        model_type in sweep.TEXT_TYPES
    ):  # the sweep has seen that stock breaks any graph that we do
        assert found[2:] == documented[2:]


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(8))
def test_the_others(share):
    """Another release of transformers has other code, so there only our own refusals are held."""
    others = [name for name in verdicts.TYPES if name not in SERVED][share::8]
    if not verdicts.IS_PAGES_RELEASE:
        others = [name for name in others if name in verdicts.REFUSED]
    found = {name: verdicts.verdict(name) for name in others}
    assert found == {name: DOCUMENTED.get(name) for name in others}


def test_the_page_covers_speech():
    served = [x for x in MODEL_FOR_CTC_MAPPING_NAMES if isinstance(DOCUMENTED.get(x), list)]
    assert set(MODEL_FOR_CTC_MAPPING_NAMES) - set(served) <= {"granite_speech5_ctc"}


@pytest.mark.parametrize("model_type", ["bert", "t5", "xlm", "llama", "hubert", "wavlm"])
@pytest.mark.parametrize("lost", ["attention_mask", "global_attention_mask", "query"])
def test_the_sweep_fails_when_attention_is_broken(monkeypatch, model_type, lost):
    patch, patching = lfattn.patch, []

    def unsuspecting(*arguments, **options):
        """Or the trial run would refuse the model before the sweep saw it."""
        patching.append(True)
        model = patch(*arguments, **options)
        patching.clear()
        return model

    def broken(given):
        names = [lost, "key_mask"] if lost == "attention_mask" else [lost]
        wrong = {"query": 0 * given["query"]} if lost == "query" else dict.fromkeys(names)
        return None if patching else wrong

    monkeypatch.setattr(lfattn, "patch", unsuspecting)
    with OnEachCall(broken), pytest.raises(AssertionError):
        (sweep_media if model_type in ("hubert", "wavlm") else sweep).examine(model_type)


@pytest.mark.parametrize(
    "model_type, kind",
    [("wav2vec2-conformer", "rotary"), ("wav2vec2-bert", "relative"), ("wav2vec2-bert", None)],
)
@pytest.mark.sweep
def test_a_conformers_other_positions(model_type, kind):
    row = sweep_media.examine(model_type, position_embeddings_type=kind)
    assert row[1] == ("can have none" if kind == "relative" else "none")
