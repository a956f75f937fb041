"""The few lines in a saved folder that, under `trust_remote_code=True`, import lfattn.

They stand in for the config class, which every loader asks for first.
"""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from lfattn.hf.patching.entries import Entry

_MODULE = "configuration_lfattn"
_REFERENCE = f"{_MODULE}.SavedConfig"
_DISPLACED = "StockConfig"  # where `auto_map` keeps a remote model's own config class
# Saved folders name this import, so it must keep working.
_CODE = '''"""This model was patched by lfattn, which must be installed to load it."""

from lfattn.hf import SavedConfig

__all__ = ["SavedConfig"]
'''


class SavedConfig:
    """Gives the model's own config. Its import has already taught transformers the rest."""

    @classmethod
    def register_for_auto_class(cls) -> None:
        """transformers calls this on remote classes, so that saving copies their source."""

    @classmethod
    def from_pretrained(cls, path: str, **options: Any) -> object:
        saved, _ = PreTrainedConfig.get_config_dict(path, **options)
        if own := saved["auto_map"].get(_DISPLACED):
            kind: Any = get_class_from_dynamic_module(own, path, **options)
            kind.register_for_auto_class()
        else:
            kind = CONFIG_MAPPING[saved["model_type"]]
        return kind.from_pretrained(path, **options)


def add(folder: Path, config: Entry) -> None:
    remove(config)
    classes = config.setdefault("auto_map", {})
    if "AutoConfig" in classes:
        classes[_DISPLACED] = classes["AutoConfig"]
    classes["AutoConfig"] = _REFERENCE
    (folder / f"{_MODULE}.py").write_text(_CODE, encoding="utf-8")


def remove(config: Entry) -> None:
    classes = dict(config.pop("auto_map", None) or {})
    own = classes.pop(_DISPLACED, None)
    if classes.get("AutoConfig") == _REFERENCE:
        del classes["AutoConfig"]
    if classes := ({"AutoConfig": own} if own else {}) | classes:
        config["auto_map"] = classes
