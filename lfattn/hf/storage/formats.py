"""Reads a config's "lfattn" entry, in any released format, and patches a model as it says.

An entry is the settings of the model's one encoder, or `{"encoders": {name: settings}}`.
An encoder that its model's config would not build has the differences under "config".
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from lfattn.hf.patching import layers
from lfattn.hf.patching.entries import FORMAT_VERSION, Entry
from lfattn.hf.patching.target import Target
from lfattn.hf.state.settings import Settings, restored

# The first of these that a config has is the number of its encoder's layers.
DEPTH_NAMES = (
    "encoder_layers",
    "num_encoder_layers",
    "num_layers",
    "n_layers",
    "num_hidden_layers",
)
# By format. Released folders hold exactly these, so a new setting needs a new format.
FIELDS = {1: {"window", "dilation", "block", "layers", "global_tokens", "global_projections"}}
FIELDS[1] |= {"max_length", "stock_length"}
FIELDS[2] = FIELDS[1] | {"trained_length", "full_length", "separator", "every_layer", "unpad"}
FIELDS[2] |= {"tokenizer_length", "depth"}
FIELDS[3] = FIELDS[2] | {"overlap", "balance", "table_length", "is_sinusoid"}
FIELDS[3] |= {"class_tokens", "splits"}
FIELDS[4] = FIELDS[3] | {"asked", "separator_count", "pooling"}


def damaged(error: Exception | str) -> ValueError:
    return ValueError(
        f'The "lfattn" entry in config.json is damaged: {str(error).rstrip(".")}. '
        "Restore the file, or patch and save the model again."
    )


def check_version(entry: object) -> None:
    version = entry.get("format_version") if isinstance(entry, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f'The "lfattn" entry in config.json has format {version}, and this release reads '
            f"up to {FORMAT_VERSION}. Upgrade lfattn."
        )
    if type(version) is not int or version not in FIELDS:
        raise damaged(f"format_version is {version!r}")


def by_encoder(model: nn.Module, entry: Entry) -> Iterator[tuple[Target, Entry]]:
    """Each encoder that the entry names, with its own entry."""
    check_version(entry)
    named = entry.get("encoders", {"": entry})
    if not isinstance(named, dict) or not named:
        raise damaged(f"encoders is {named!r}")
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    for path, own_entry in named.items():
        check_version(own_entry)
        module = modules.get(path)
        if not isinstance(module, PreTrainedModel):
            raise ValueError(
                f"Load this checkpoint with the class that it was saved from. It has a patched "
                f"model at {path!r}, and a {type(model).__name__} has none there."
            )
        yield Target(module), own_entry


def settings_for(target: Target, entry: Entry) -> Settings:
    """The model may have been built with fewer layers than were saved."""
    try:
        fields = {name: x for name, x in entry.items() if name not in ("format_version", "config")}
        if odd := sorted(set(fields) ^ FIELDS[entry["format_version"]]):
            raise ValueError(f"{odd[0]!r} is {'unknown' if odd[0] in fields else 'missing'}")
        if entry["format_version"] == 1:
            fields |= _added_by_format_2(target)
        depth = fields.pop("depth")
        if isinstance(fields["layers"], dict):
            fields["layers"] = {int(number): x for number, x in fields["layers"].items()}
        settings = restored(**fields)
        if settings.window is None and target.family.text and target.family.own_window is None:
            raise ValueError("window is null, but the model has none of its own")
        if (settings.stock_length is None) != (target.tables.length is None):
            raise ValueError(f"stock_length is {settings.stock_length}")
        kept = layers.numbered(settings.layers, depth).items()
        built = len(target.runs())
        settings = dataclasses.replace(settings, layers={at: x for at, x in kept if at < built})
        layers.planned(settings, target.own_windows(), target.heads)
    except (TypeError, ValueError) as error:
        raise damaged(error) from error
    return settings


def saved_config(target: Target) -> Entry:
    """As its file has it, whatever the caller has overridden. Empty unless that is local."""
    folder = target.model.config.name_or_path
    is_local = folder and (saved := Path(folder, "config.json")).is_file()
    return dict(json.loads(saved.read_bytes())) if is_local else {}


def _added_by_format_2(target: Target) -> Entry:
    """Format 1 left these to the model's shape."""
    depth, config = len(target.runs()), saved_config(target)
    name = next((name for name in DEPTH_NAMES if name in config), "")
    if name and getattr(target.config, name, None):
        depth = depth * config[name] // getattr(target.config, name)
    return {"depth": depth, "every_layer": all(target.own_windows())}
