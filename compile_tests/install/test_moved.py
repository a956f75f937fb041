"""Do the first release's module names still lead to the same code?"""

import importlib

import pytest

import lfattn
from lfattn.core import moved


@pytest.mark.parametrize("old, new", moved.NEW_NAMES.items())
def test_both_names_give_one_module(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)


def test_the_usual_ways_to_import():
    from lfattn.commands import info
    from lfattn.commands.convert import run
    from lfattn.errors import BackendError

    assert (info.__name__, run.__module__) == (
        "lfattn.tools.commands.info",
        "lfattn.tools.commands.convert",
    )
    assert BackendError is lfattn.BackendError
    assert lfattn.__getattr__("pattern").Pattern(1, 2).right == 2
    with pytest.raises(AttributeError):
        lfattn.nothing  # noqa: B018
