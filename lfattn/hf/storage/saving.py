"""Saves a model with the entry that it has now. All is decided before the first byte is written."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import huggingface_hub
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.hf.patching import entry, layers
from lfattn.hf.patching.entry import Entry
from lfattn.hf.patching.search import patched_parts
from lfattn.hf.patching.tables import unwrapped
from lfattn.hf.runtime import subclass
from lfattn.hf.runtime.subclass import Inputs
from lfattn.hf.storage import shapes, staging, stub

ADAPTER_GUARD = "run `import lfattn` before loading this adapter, which needs a patched model"


def save(model: PreTrainedModel, options: Inputs, stock: Callable[[Inputs], object]) -> None:
    """`options` are `save_pretrained`'s arguments, by name."""
    sizes = shapes.of(model)
    record = entry_of(model, sizes.get("", {}))
    folder = Path(options["save_directory"])
    weights = options.get("state_dict")
    if any(unwrapped(name) != name for name, _ in model.named_modules()):
        weights = model.state_dict() if weights is None else weights
        options = options | {"state_dict": {unwrapped(name): x for name, x in weights.items()}}

    # With a distributed checkpoint every rank writes, so there is no one moment to swap at.
    shared = options.get("distributed_checkpoint") or not _writes(options)
    with contextlib.nullcontext(folder) if shared else staging.staged(folder) as stage:
        stock(options | {"save_directory": str(stage), "push_to_hub": False})
        if _writes(options):
            stamp_adapters(stage, record)
            with _editing(stage / "config.json") as config:
                if config:
                    _stamp(stage, config, record, sizes)
            if options.get("push_to_hub"):
                _push(stage, options.get("repo_id", folder.name), options)
    if getattr(model.config, "distributed_config", None) and torch.distributed.is_initialized():
        torch.distributed.barrier()  # as stock does, so that other ranks may read the folder


def refresh(config: PreTrainedConfig) -> None:
    """Brings its entry up to date, if the model that it belongs to is alive."""
    modules = list(subclass.EXTENDED) if entry.KEY in vars(config) else []
    owners = [x for x in modules if isinstance(x, PreTrainedModel) and "config" in vars(x)]
    owners = [x for x in owners if vars(x.config) is vars(config)]
    if owners:
        outermost = max(owners, key=lambda x: len(list(x.modules())))
        with contextlib.suppress(ValueError):  # which saving the model reports
            vars(config)[entry.KEY] = entry_of(outermost) or vars(config)[entry.KEY]


def entry_of(model: torch.nn.Module, written: Collection[str] = ()) -> Entry | None:
    """Raises if no entry would give a loaded model the attention that this one has.

    The settings named in `written` go into the model's config itself.
    """
    found = {}
    for path, target in patched_parts(model):
        live = [layer and layer._replace(number=0) for layer in target.layers()]
        planned = layers.planned(target.settings(), target.own_windows(), target.heads)
        if live != [layer._replace(number=0) for layer in planned]:
            raise ValueError(
                "Call lfattn.patch(model) again before saving. Some of its layers come from "
                "another model, and their attention can't be saved with this one's settings."
            )
        own = {k: x for k, x in shapes.differences(model, target).items() if k not in written}
        found[unwrapped(path)] = entry.of_encoder(target) | ({"config": own} if own else {})
    if set(found) <= {""}:
        return found.get("")
    return {"format_version": entry.FORMAT_VERSION, "encoders": found}


def stamp_adapters(folder: Path, record: Entry | None) -> None:
    """PEFT keeps `auto_mapping` as it is, and fails on a `peft_type` that it doesn't know."""
    for path in folder.rglob("adapter_config.json"):
        with _editing(path) as config:
            mapping = {
                k: x for k, x in (config.get("auto_mapping") or {}).items() if k != entry.KEY
            }
            config["auto_mapping"] = mapping | ({entry.KEY: record} if record else {}) or None
            config["peft_type"] += f" ({ADAPTER_GUARD})" if record else ""


def _stamp(folder: Path, config: Entry, record: Entry | None, sizes: dict[str, Entry]) -> None:
    for name, part in [("", config), *config.items()]:
        if isinstance(part, dict) and "model_type" in part:
            part.update(sizes.get(name, {}))
            for key in (entry.KEY, *entry.GUARDED):
                if key == entry.KEY or entry.is_guard(part.get(key)):
                    part.pop(key, None)
            stub.remove(part)
    if record is not None:
        config.update(dict.fromkeys(entry.GUARDED, entry.LOAD_GUARD), **{entry.KEY: record})
        stub.add(folder, config)


def _writes(options: Inputs) -> bool:
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    return bool(options.get("is_main_process", True)) and is_first


def _push(folder: Path, name: str, options: Inputs) -> None:
    hub = huggingface_hub.HfApi(token=options.get("token"))
    repository = hub.create_repo(name, private=options.get("private"), exist_ok=True).repo_id
    given = {x: options[x] for x in ("commit_message", "create_pr", "revision") if x in options}
    hub.upload_folder(repo_id=repository, folder_path=folder, **given)


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Entry]:
    """Empty if there is no such file."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    yield content
    if content:
        path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
