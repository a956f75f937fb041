"""The "lfattn" entry of a config, as it is written. `lfattn.hf.storage.formats` reads it back."""

import dataclasses
from typing import Any

from transformers import PreTrainedConfig

from lfattn.hf.patching.target import Target
from lfattn.hf.runtime.config_view import IMPLEMENTATION

FORMAT_VERSION = 2
KEY = "lfattn"
# Saved as the name of an implementation. There is none such, so transformers raises, quoting it.
LOAD_GUARD = (
    "lfattn: run `import lfattn` before loading this checkpoint, or pass trust_remote_code=True, "
    "or use lfattn.from_pretrained"
)
# A caller may well override the first, but hardly both.
GUARDED = ("attn_implementation", "experts_implementation")

Entry = dict[str, Any]  # JSON


def of_encoder(target: Target) -> Entry:
    settings = target.settings()
    entry = {"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)}
    entry["layers"] = {str(number): dict(options) for number, options in settings.layers.items()}
    if not isinstance(settings.global_tokens, str):
        entry["global_tokens"] = list(settings.global_tokens)
    return entry | {"depth": len(target.runs())}


def attach(config: PreTrainedConfig, entry: Entry) -> None:
    """For models that are built from this config. It is worked out afresh before each use."""
    vars(config).update({KEY: entry, **dict.fromkeys(GUARDED, LOAD_GUARD)})


def detach(config: PreTrainedConfig, implementation: str | None = None) -> PreTrainedConfig:
    """Takes all that is ours out of a config and those within it.

    A model that is already built needs an `implementation` named, or it would make no masks.
    """
    settings = vars(config)
    settings.pop(KEY, None)
    for name, x in list(settings.items()):
        if name in GUARDED and is_guard(x):
            del settings[name]
        elif any(kind in name for kind in GUARDED) and (is_guard(x) or x == IMPLEMENTATION):
            settings[name] = implementation  # where the config keeps what it was built with
        elif isinstance(x, PreTrainedConfig):
            detach(x, implementation)
    return config


def is_guard(name: object) -> bool:
    """Each release has its own wording."""
    return isinstance(name, str) and name.startswith(IMPLEMENTATION) and name != IMPLEMENTATION
