"""Does `attn_implementation="lfattn"` equal eager in every type with a window, as the docs say?"""

import pytest

from compile_tests.models import census, window_census
from lfattn.hf.attention import stock, window_layer

DOCUMENTED = window_census.documented()


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", window_census.types())
def test_equals_eager(model_type):
    """Another release of transformers has other code, so there only the results are held."""
    try:
        row = window_census.examine(model_type)
    except window_census.StockFails as error:
        if census.IS_PAGES_RELEASE:
            raise
        pytest.skip(f"the tiny model doesn't suit this release: {error.__cause__!r}")
    if census.IS_PAGES_RELEASE:
        assert row == DOCUMENTED.get(model_type)


@pytest.mark.skipif(not census.IS_PAGES_RELEASE, reason="the page is about another release")
def test_the_page_has_every_family():
    assert sorted(DOCUMENTED) == window_census.types()
    assert window_census.families() <= {window_census.family(name) for name in DOCUMENTED}
    assert not [name for name, row in DOCUMENTED.items() if window_census.NO_REASON in row[1]]


def _wider(call):
    return call._replace(pattern=call.pattern._replace(left=call.pattern.left + 1))


def _unpadded(call):
    return call._replace(masks=call.masks._replace(key_mask=None))


def _with_no_key_gradient(call):
    key = call.qkv.key
    return call._replace(qkv=call.qkv._replace(key=key.detach() + 0 * key))


@pytest.mark.parametrize("model_type", ["mistral", "modernbert"])
@pytest.mark.parametrize(
    "spoil, what",
    [(_wider, "outputs"), (_unpadded, "outputs"), (_with_no_key_gradient, "the gradient")],
)
def test_the_census_fails_when_the_op_is_broken(monkeypatch, model_type, spoil, what):
    right = window_layer.compute
    monkeypatch.setattr(window_layer, "compute", lambda call: right(spoil(call)))
    with pytest.raises(AssertionError, match=f"^{what}.* from eager"):
        window_census.examine(model_type)


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_the_census_fails_when_stocks_way_loses_the_mask(monkeypatch, model_type):
    monkeypatch.setattr(stock, "mask", lambda _: None)
    with pytest.raises(AssertionError, match=r"^outputs.* from eager"):
        window_census.examine(model_type)
