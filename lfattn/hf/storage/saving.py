"""Saves a model with the entry that it has now. All is decided before the first byte is written."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.core.dependencies import relying_on
from lfattn.hf.patching import entries, layers
from lfattn.hf.patching.entries import Entry
from lfattn.hf.patching.search import patched_targets
from lfattn.hf.patching.tables import unwrapped
from lfattn.hf.storage import shapes, staging, stub
from lfattn.hf.storage.adapter_patches import listed
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.surgery.wrapping import Original
from lfattn.hf.transformers_private import UPLOAD

ADAPTER_GUARD = " (run `import lfattn` before loading this adapter, which needs a patched model)"
_CARD = "README.md"


def save(model: PreTrainedModel, options: Inputs, stock: Original) -> object:
    """`options` are `save_pretrained`'s arguments, by name."""
    sizes = shapes.of(model)
    entry = entry_of(model, sizes.get("", {}))
    if options.get("distributed_checkpoint") and options.get("push_to_hub") and entry:
        entries.attach(model.config, entry)  # stock uploads a folder that it puts together itself
        return stock(options)
    with relying_on("transformers", "saving"):
        upload = getattr(model, UPLOAD) if options.get("push_to_hub") else None
    folder, weights = Path(options["save_directory"]), options.get("state_dict")
    if any(unwrapped(name) != name for name, _ in model.named_modules()):
        weights = model.state_dict() if weights is None else weights
        options = options | {"state_dict": {unwrapped(name): x for name, x in weights.items()}}

    # With a distributed checkpoint every rank writes, so there is no one moment to swap at.
    in_place = options.get("distributed_checkpoint") or not _writes(options) or folder.is_file()
    with contextlib.nullcontext(folder) if in_place else staging.staged(folder) as stage:
        stock(options | {"save_directory": str(stage), "push_to_hub": False})
        if folder.is_file():  # which stock has reported
            return None
        if _writes(options):
            if (stage / "adapter_config.json").exists() and vars(model).get("peft_config"):
                stamp_adapter(stage, listed(model).get(model.active_adapters()[0], entry))
            with _editing(stage / "config.json") as config:
                if config:
                    _stamp(model, stage, config, entry, sizes)
        written = {path.name for path in stage.glob("*")}
    if upload is not None:
        _push(model, folder, written, upload, options, stock)
    if getattr(model.config, "distributed_config", None) and torch.distributed.is_initialized():
        torch.distributed.barrier()  # as stock does, so that other ranks may read the folder
    return None


def _push(
    model: PreTrainedModel, folder: Path, new: set[str], upload: Any, given: Inputs, stock: Original
) -> None:
    """Stock pushes only within a save. So it saves no weights elsewhere, and uploads our folder."""

    def upload_ours(scratch: str, repo_id: str, _: object, **options: object) -> None:
        shutil.copyfile(Path(scratch, _CARD), folder / _CARD)
        others = {x.name: math.inf for x in folder.iterdir() if x.name not in {*new, _CARD}}
        upload(str(folder), repo_id, others, **options)

    little: Inputs = {} if "adapter_config.json" in new else {"state_dict": {}}
    options = {name: x for name, x in given.items() if name != "distributed_checkpoint"}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            vars(model)[UPLOAD] = upload_ours
            stock({"repo_id": folder.name} | options | little | {"save_directory": scratch})
        finally:
            del vars(model)[UPLOAD]


def to_dict(config: PreTrainedConfig, given: Inputs, stock: Original) -> Entry:
    refresh(config)
    saved = dict(stock(given)) | entries.guards(config)
    saved[entries.KEY] = saved.pop(entries.KEY)  # last, since reading it lifts the guards
    return _with_whole_window(config, saved)


def _with_whole_window(config: PreTrainedConfig, saved: Entry) -> Entry:
    """A two-way Gemma halves its window on loading. Older releases also save the halved one."""
    both: Entry = {x: saved.get(x) for x in ("use_bidirectional_attention", "sliding_window")}
    if all(both.values()) and type(config)(**both).sliding_window != config.sliding_window:
        saved["sliding_window"] = 2 * (config.sliding_window - 1)
    for name, part in vars(config).items():
        if isinstance(part, PreTrainedConfig) and isinstance(saved.get(name), dict):
            _with_whole_window(part, saved[name])
    return saved


def refresh(config: PreTrainedConfig) -> None:
    """Brings its entry up to date, if the model that it belongs to is alive."""
    modules = list(subclass.EXTENDED) if entries.KEY in vars(config) else []
    owners = [x for x in modules if isinstance(x, PreTrainedModel) and "config" in vars(x)]
    owners = [x for x in owners if vars(x.config) is vars(config)]
    if owners:
        outermost = max(owners, key=lambda x: len(list(x.modules())))
        with contextlib.suppress(ValueError):  # which saving the model reports
            vars(config)[entries.KEY] = entry_of(outermost) or vars(config)[entries.KEY]


def entry_of(model: torch.nn.Module, written: Collection[str] = ()) -> Entry | None:
    """Raises if no entry would give a loaded model the attention that this one has.

    The settings named in `written` go into the model's config itself.
    """
    found = {}
    for path, target in patched_targets(model):
        live = [layer and layer._replace(number=0) for layer in target.layers()]
        planned = layers.planned(target.settings(), target.own_windows(), target.heads)
        if live != [layer._replace(number=0) for layer in planned]:
            raise ValueError(
                "Call lfattn.patch(model) again before saving. Some of its layers come from "
                "another model, and their attention can't be saved with this one's settings."
            )
        own = {k: x for k, x in shapes.differences(model, target).items() if k not in written}
        found[unwrapped(path)] = entries.of_encoder(target) | ({"config": own} if own else {})
    return entries.of_encoders(found)


def stamp_adapter(folder: Path, entry: Entry | None) -> None:
    """PEFT keeps `auto_mapping` as it is, and fails on a `peft_type` that it doesn't know."""
    with _editing(folder / "adapter_config.json") as config:
        if config:
            mapping = {k: x for k, x in (config["auto_mapping"] or {}).items() if k != entries.KEY}
            config["auto_mapping"] = mapping | ({entries.KEY: entry} if entry else {}) or None
            config["peft_type"] += ADAPTER_GUARD if entry else ""


def _stamp(
    model: PreTrainedModel, folder: Path, config: Entry, entry: Entry | None, sizes: Entry
) -> None:
    for name, part in [("", config), *config.items()]:
        if isinstance(part, dict) and "model_type" in part:
            part.update(sizes.get(name, {}))
            entries.remove(part)
            stub.remove(part)
    if entry is not None:
        _with_whole_window(model.config, config)
        config.update(entries.guards(model.config), **{entries.KEY: entry})
        stub.add(folder, config)
        _stamp_towers(model, config, entry.get("encoders", {}))


def _stamp_towers(model: PreTrainedModel, config: Entry, by_path: dict[str, Entry]) -> None:
    """A tower's class, such as CLIPVisionModel, reads only its own part of the config."""
    for path, target in patched_targets(model):
        kind = target.model.config.model_type
        parts = [x for x in config.values() if isinstance(x, dict) and x.get("model_type") == kind]
        if len(parts) == 1 and unwrapped(path) in by_path:
            parts[0] |= entries.guards(target.model.config)
            parts[0][entries.KEY] = by_path[unwrapped(path)]


def _writes(options: Inputs) -> bool:
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    return bool(options.get("is_main_process", True)) and is_first


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Entry]:
    """Empty if there is no such file. Its keys keep their order, which for labels matters."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    yield content
    if content:
        path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
