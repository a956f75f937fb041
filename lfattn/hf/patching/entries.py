"""The "lfattn" entry of a config, as it is written. `lfattn.hf.storage.formats` reads it back."""

import dataclasses
from typing import Any

from transformers import PreTrainedConfig

from lfattn.hf.patching.target import Target
from lfattn.hf.surgery.config_view import IMPLEMENTATION
from lfattn.hf.transformers_private import CHOICE, EXPERTS, set_implementation, stock_implementation

FORMAT_VERSION = 4
KEY = "lfattn"
# Saved as the name of an implementation. There is none such, so transformers raises, quoting it.
LOAD_GUARD = (
    "lfattn: run `import lfattn` before loading this checkpoint, or pass trust_remote_code=True, "
    "or use lfattn.from_pretrained"
)
# A caller may well override the first, but hardly both.
GUARDED = ("attn_implementation", "experts_implementation")
_KEPT_GUARD = "lfattn_guard"

Entry = dict[str, Any]  # JSON


def of_encoder(target: Target) -> Entry:
    settings = target.settings()
    entry = {"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)}
    entry["layers"] = {str(number): dict(options) for number, options in settings.layers.items()}
    if not isinstance(settings.global_tokens, str):
        entry["global_tokens"] = list(settings.global_tokens)
    entry["class_tokens"], entry["asked"] = list(settings.class_tokens), list(settings.asked)
    return entry | {"max_length": settings.asked_length, "depth": len(target.runs())}


def of_encoders(by_name: dict[str, Entry]) -> Entry | None:
    """From those of a module's encoders, by their names in it."""
    if set(by_name) <= {""}:
        return by_name.get("")
    return {"format_version": FORMAT_VERSION, "encoders": by_name}


def attach(config: PreTrainedConfig, entry: Entry) -> None:
    """For models that are built from this config. It is worked out afresh before each use."""
    vars(config)[KEY] = entry


def guards(config: PreTrainedConfig) -> Entry:
    """What a saved config holds beside the entry, so that stock transformers can't build it.

    Saving it again without lfattn drops the first two, but keeps the aliases and the third.
    One alias leads nowhere, since a pipeline buries any but an `AttributeError` among tracebacks.
    """
    aliases = type(config).attribute_map | {EXPERTS: _KEPT_GUARD, CHOICE: LOAD_GUARD}
    return dict.fromkeys((*GUARDED, _KEPT_GUARD), LOAD_GUARD) | {"attribute_map": aliases}


def remove(settings: Entry) -> None:
    """Takes the entry and the guards out of a config's attributes, or out of its JSON."""
    if _KEPT_GUARD in settings:
        settings.pop("attribute_map", None)
    for name in (KEY, _KEPT_GUARD, *(x for x in GUARDED if is_guard(settings.get(x)))):
        settings.pop(name, None)


def _read(config: PreTrainedConfig) -> object:
    if KEY not in vars(config):
        raise AttributeError(f"{type(config).__name__!r} object has no attribute {KEY!r}")
    return vars(config)[KEY]


def _write(config: PreTrainedConfig, entry: Entry) -> None:
    """Comes before its validators, which refuse `output_attentions` beside the guard."""
    attach(config, entry)
    if aliases := vars(config).get("attribute_map"):
        vars(config)["attribute_map"] = {k: x for k, x in aliases.items() if not is_guard(x)}
    if is_guard(stock_implementation(config)):
        set_implementation(config, None)


ATTRIBUTE = property(_read, _write, lambda config: vars(config).__delitem__(KEY))


def detach(config: PreTrainedConfig, implementation: str | None = None) -> PreTrainedConfig:
    """Takes all that is ours out of a config and those within it.

    A model that is already built needs an `implementation` named, or it would make no masks.
    """
    settings = vars(config)
    remove(settings)
    for name, x in list(settings.items()):
        if any(kind in name for kind in GUARDED) and is_guard(x):
            settings[name] = implementation  # where the config keeps what it was built with
        elif isinstance(x, PreTrainedConfig):
            detach(x, implementation)
    return config


def is_guard(name: object) -> bool:
    """Each release has its own wording."""
    return isinstance(name, str) and name.startswith(IMPLEMENTATION) and " " in name
