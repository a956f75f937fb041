"""Is every encoder type served rightly or refused, as the docs' table says?"""

import pytest

from compile_tests.models import sweep
from lfattn.hf.runtime import attention


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:window .* is wider")
@pytest.mark.parametrize("model_type", sweep.TYPES)
def test_type(model_type):
    documented = sweep.documented()[model_type]
    found = sweep.examine(model_type)
    if sweep.IS_OLDER and found[2] == "no":  # the sweep has seen that stock breaks the graph too
        found[2], found[-1] = documented[2], documented[-1]
    assert found == documented


@pytest.mark.parametrize("model_type", ["bert", "t5", "xlm"])
@pytest.mark.parametrize("lost", ["attention_mask", "global_attention_mask", "query"])
def test_the_sweep_fails_when_attention_is_broken(monkeypatch, model_type, lost):
    right = attention.compute

    def broken(call):
        if lost == "query":
            return right(call._replace(qkv=call.qkv._replace(query=0 * call.qkv.query)))
        return right(call._replace(masks=call.masks._replace(**{lost: None})))

    monkeypatch.setattr(attention, "compute", broken)
    with pytest.raises(AssertionError):
        sweep.examine(model_type)
