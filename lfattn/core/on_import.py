"""Run a registration when its module is imported, so that `import lfattn` needn't import it."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def on_import(name: str, register: Callable[[], object]) -> None:
    if name in sys.modules:
        _try(name, register)
        return
    _watcher.waiting[name] = register
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def _try(name: str, register: Callable[[], object]) -> None:
    """Whatever has changed in that module, its import must work. The feature raises when used."""
    try:
        register()
    except Exception as error:
        warnings.warn(f"lfattn can't register with {name}: {error}", stacklevel=2)


class _Watcher:
    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[], object]] = {}
        self.busy: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self.waiting or name in self.busy:
            return None
        self.busy.add(name)  # lets the other finders answer the lookup below
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.busy.discard(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self.waiting:
                _try(name, self.waiting.pop(name))

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()
