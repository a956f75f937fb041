"""What `lfattn info FOLDER` says. The model is built on the meta device, so no weight is read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, PreTrainedConfig
from transformers.tokenization_utils_base import LARGE_INTEGER

from lfattn import hf
from lfattn.core.errors import UnsupportedModelError
from lfattn.hf import pretrained
from lfattn.hf.patching import entries
from lfattn.hf.patching.search import patched_targets
from lfattn.hf.state.settings import PATTERN_OPTIONS
from lfattn.hf.storage import formats, staging

_CONFIG, _ADAPTER, _MODULES = "config.json", "adapter_config.json", "modules.json"
_SHOWN = (*PATTERN_OPTIONS, "max_length", "trained_length", "overlap", "balance", "full_length")


def describe(folder: Path, trust_remote_code: bool) -> str:
    pretrained.check_folder(folder)
    lines = []
    if (folder / _MODULES).exists():
        modules = sentence_modules(folder / _MODULES)
        lines.append(f"Sentence Transformers model: {', '.join(kind for kind, _ in modules)}")
        folder /= next((path for kind, path in modules if kind.endswith("Transformer")), "")
    if (folder / _ADAPTER).exists():
        try:
            lines += _adapter(read(folder / _ADAPTER))
        except (AttributeError, TypeError) as error:
            raise ValueError(f"{folder / _ADAPTER} is damaged: {error}.") from error
    elif (folder / _CONFIG).exists():
        lines += _model(folder, trust_remote_code)
    else:
        inner = sorted({x.parent.name for x in folder.glob(f"*/{_CONFIG}")})
        fix = f"Try {folder / inner[0]}." if inner else "Give a folder that save_pretrained wrote."
        raise ValueError(f"{folder} has no {_CONFIG} and no {_ADAPTER}. {fix}")
    return "\n".join([*lines, weights(folder), *_leftovers(folder), *_tokenizer(folder)])


def read(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, kind):
        raise ValueError(f"{path} is damaged: it holds a {type(content).__name__}.")
    return content


def sentence_modules(path: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    try:
        return [(x["type"].rpartition(".")[2], str(x["path"])) for x in read(path, list)]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: each module needs a type and a path.") from error


def _adapter(config: entries.Entry) -> Iterator[str]:
    """As recorded, since its base model may be out of reach."""
    kind = str(config.get("peft_type")).partition(" (")[0]
    yield f"{kind} adapter for {config.get('base_model_name_or_path') or 'an unnamed model'}"
    entry = (config.get("auto_mapping") or {}).get(entries.KEY)
    if entry is None:
        yield "It records no patch, so it leaves its model's attention as it is."
        return
    formats.check_version(entry)
    yield f"Loading it patches its model (lfattn format {entry['format_version']}):"
    for name, own_entry in entry.get("encoders", {"": entry}).items():
        settings = ", ".join(
            f"{x}={own_entry[x]!r}" for x in _SHOWN if own_entry.get(x) not in (None, {})
        )
        yield f"  {name}: {settings}" if name else f"  {settings}"


def _model(folder: Path, trust_remote_code: bool) -> Iterator[str]:
    saved = read(folder / _CONFIG)
    has_code = any(name.startswith("AutoModel") for name in saved.get("auto_map") or ())
    if has_code and not trust_remote_code:
        raise ValueError(f"{folder} has model code of its own. To run it, add --trust-remote-code.")
    if not has_code and str(saved.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(
            f"{folder / _CONFIG} has model_type {saved.get('model_type')!r}, which this release "
            "of transformers doesn't know. If it is a new type, upgrade transformers."
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=has_code)
        model = _without_weights(config, has_code)
    except Exception as error:  # transformers has many kinds for a bad config
        raise ValueError(f"{folder / _CONFIG} can't be loaded. {error}") from error
    name = (config.architectures or [type(model).__name__])[0]
    if entries.KEY in saved:
        yield f"{name}, saved patched (lfattn format {saved[entries.KEY]['format_version']})"
        for path, target in patched_targets(model):
            yield f"{path}: {hf.describe(target.model)}" if path else str(hf.describe(model))
        return
    yield f"{name}, not saved patched"
    try:
        yield str(hf.describe(model))
    except UnsupportedModelError as error:
        yield str(error)


def _without_weights(config: PreTrainedConfig, has_code: bool) -> torch.nn.Module:
    try:
        kind: Any = pretrained.class_for(config)
    except ValueError:  # a head of the user's own, which has no part in attention
        kind = AutoModel
    with torch.device("meta"):
        model: torch.nn.Module = (
            kind.from_config(config, trust_remote_code=has_code)
            if hasattr(kind, "from_config")
            else kind(config)
        )
    return model


def weights(folder: Path) -> str:
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("*_model*.bin")])
    for path in (x for x in files if x.suffix == ".safetensors"):
        try:
            with safe_open(path, "pt"):  # which checks its header against its size
                pass
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}.") from error
    for index in folder.glob("*.index.json"):
        if missing := set(read(index).get("weight_map", {}).values()) - {x.name for x in files}:
            raise ValueError(f"{folder} lacks {min(missing)}, which {index.name} names.")
    sizes = [f"{path.name} ({path.stat().st_size / 1e6:.1f} MB)" for path in files]
    return f"Weights: {', '.join(sizes) or 'none'}"


def _leftovers(folder: Path) -> Iterator[str]:
    for left in folder.glob(f"{staging.PREFIX}*"):
        yield f"{left.name} is from a save that is running or was killed. A later one removes it."


def _tokenizer(folder: Path) -> Iterator[str]:
    """Its limit is what cuts the input in practice, whatever the model can read."""
    for name, key in (
        ("sentence_bert_config.json", "max_seq_length"),
        ("tokenizer_config.json", "model_max_length"),
    ):
        limit = read(folder / name).get(key) if (folder / name).exists() else None
        if isinstance(limit, int) and limit < LARGE_INTEGER:
            yield f"Truncation: at {limit} tokens, by {name}"
            return
