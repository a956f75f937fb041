"""Do the first release's module names still lead to the same code?"""

import importlib

import pytest

import lfattn

# As `git ls-tree -r ad31d17 lfattn` lists them, by the folder that each has moved to.
RELEASED = {
    "core": "band call checks dispatch dropout errors layout on_import pattern schema table",
    "ops": "diagonal flops functional op sharding",
    "tools": "cli commands.build commands.check commands.convert commands.info plot selftest",
}


@pytest.mark.parametrize(
    "folder, name", [(folder, name) for folder, names in RELEASED.items() for name in names.split()]
)
def test_both_names_give_one_module(folder, name):
    old, new = (importlib.import_module(f"lfattn.{x}") for x in (name, f"{folder}.{name}"))
    assert old is new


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
