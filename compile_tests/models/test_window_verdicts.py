"""Does `attn_implementation="lfattn"` equal eager in every type with a window, as the docs say?"""

import pytest
from transformers import AttentionMaskInterface

from compile_tests.models import verdicts, window_verdicts
from compile_tests.support.tools import OnEachCall

DOCUMENTED = window_verdicts.documented()


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", window_verdicts.types())
def test_equals_eager(model_type):
    """Another release of transformers has other code, so there only the results are held."""
    try:
        row = window_verdicts.examine(model_type)
    except window_verdicts.StockFails as error:
        if verdicts.IS_PAGES_RELEASE:
            raise
        pytest.skip(f"the tiny model doesn't suit this release: {error.__cause__!r}")
    if verdicts.IS_PAGES_RELEASE:
        assert row == DOCUMENTED.get(model_type)


@pytest.mark.skipif(not verdicts.IS_PAGES_RELEASE, reason="the page is about another release")
def test_the_page_has_every_family():
    assert sorted(DOCUMENTED) == window_verdicts.types()
    assert window_verdicts.families() <= {window_verdicts.family(name) for name in DOCUMENTED}
    assert not [name for name, row in DOCUMENTED.items() if window_verdicts.NO_REASON in row[1]]


def _wider(given):
    return {"left": given["left"] + 1}


def _unpadded(given):
    return {"key_mask": None}


def _with_no_key_gradient(given):
    return {"key": given["key"].detach() + 0 * given["key"]}


@pytest.mark.parametrize("model_type", ["mistral", "modernbert"])
@pytest.mark.parametrize(
    "spoil, what",
    [(_wider, "outputs"), (_unpadded, "outputs"), (_with_no_key_gradient, "the gradient")],
)
def test_the_census_fails_when_the_op_is_broken(model_type, spoil, what):
    with OnEachCall(spoil), pytest.raises(AssertionError, match=f"^{what}.* from eager"):
        window_verdicts.examine(model_type)


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_the_census_fails_when_stocks_way_loses_the_mask(monkeypatch, model_type):
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "lfattn", lambda **_: None)
    with pytest.raises(AssertionError, match=r"^outputs.* from eager"):
        window_verdicts.examine(model_type)
