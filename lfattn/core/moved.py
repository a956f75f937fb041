"""Keeps the first release's module names importable. Programs and pickles hold them."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDERS = {
    "core": "band call checks dispatch dropout errors layout on_import pattern schema table",
    "ops": "diagonal flops functional op sharding",
    "tools": "cli commands plot selftest",
}
NEW_NAMES = {
    f"lfattn.{name}": f"lfattn.{folder}.{name}"
    for folder, names in _FOLDERS.items()
    for name in names.split()
}


class _Alias(Loader):
    """Both names give one module, so its ops are not registered twice."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if _new_name(name) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_new_name(module.__name__))


def _new_name(name: str) -> str:
    """Empty for a module that has not moved."""
    top = ".".join(name.split(".")[:2])
    return NEW_NAMES[top] + name.removeprefix(top) if top in NEW_NAMES else ""


def install() -> None:
    sys.meta_path.insert(0, _Alias())
