"""PEFT's adapters: each records the patch that it was trained on, and brings it to its model.

PEFT has no extension point for this, so `install` wraps four of its methods. They change nothing
for a model that is not patched and an adapter that records no patch.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from peft.config import PeftConfigMixin
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from transformers import PreTrainedModel

from lfattn.core.dependencies import relying_on
from lfattn.hf.patching import entry
from lfattn.hf.patching.plan import Plan
from lfattn.hf.patching.search import patched_parts
from lfattn.hf.runtime import projections, subclass
from lfattn.hf.runtime.state import patched_encoders
from lfattn.hf.runtime.subclass import Inputs, Stock
from lfattn.hf.storage import formats, saving, staging
from lfattn.hf.storage.hooks import wrapped


@relying_on("peft", "keeping an adapter's patch")
def install() -> None:
    read = PeftConfigMixin.from_json_file
    for owner, name, wrapper, *usual in (
        (peft.PeftModel, "__init__", _build, "model", "peft_config"),
        (peft.PeftModel, "save_pretrained", _save, "save_directory"),
        (BaseTuner, "inject_adapter", _inject, "model", "adapter_name"),
    ):
        setattr(owner, name, wrapped(getattr(owner, name), _is_ours, wrapper, *usual))

    @functools.wraps(read)
    def read_past_guard(*args: Any, **options: Any) -> entry.Entry:
        config: entry.Entry = read(*args, **options)
        if isinstance(config.get("peft_type"), str):
            config["peft_type"] = config["peft_type"].partition(" (")[0]
        return config

    PeftConfigMixin.from_json_file = staticmethod(read_past_guard)  # type: ignore[method-assign]


def auto_class(path: str, **hub: Any) -> type:
    """The `AutoPeftModel...` class for an adapter's task."""
    task = peft.PeftConfig.from_pretrained(path, **hub).task_type
    kind = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(task or "", peft.PeftModel)
    found: type = getattr(peft, f"Auto{kind.__name__}")
    return found


def _is_ours(self: nn.Module, values: list[object]) -> bool:
    if vars(self):  # or it is only now being built
        values = [*values, self, *getattr(self, "peft_config", {}).values()]
    return any(patched_encoders(x) if isinstance(x, nn.Module) else _record_in(x) for x in values)


def _build(self: peft.PeftModel, given: Inputs, stock: Callable[[Inputs], object]) -> None:
    _patch_as_trained(given["model"], given["peft_config"])
    stock(given)
    if given["peft_config"].is_prompt_learning and patched_encoders(self):
        subclass.extend(self, {"forward": around_prompted})


def _inject(self: BaseTuner, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    model, config = given["model"], self.peft_config[given["adapter_name"]]
    _patch_as_trained(model, config)
    parts = (target for _, target in patched_parts(model))
    added = [x for x in parts if x.state and x.state.added_projections]
    if added and hasattr(config, "target_modules") and not config.inference_mode:
        by_type = getattr(self, "target_module_mapping", {})
        default = by_type.get(self.get_model_config(model)["model_type"])
        config.target_modules = default if config.target_modules is None else config.target_modules
        projections.adapt_too(config, added[0].attention[0])
    return stock(given)


def _save(self: peft.PeftModel, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    record = saving.entry_of(self.get_base_model())
    if not given.get("is_main_process", True):
        return stock(given)
    folder = Path(given["save_directory"])
    with staging.staged(folder) as stage:
        if (card := folder / "README.md").is_file():  # which PEFT adds to
            (stage / card.name).write_bytes(card.read_bytes())
        stock(given | {"save_directory": str(stage)})
        saving.stamp_adapters(stage, record)
    return None


def _record_in(config: object) -> entry.Entry | None:
    return (getattr(config, "auto_mapping", None) or {}).get(entry.KEY)


def _patch_as_trained(model: PreTrainedModel, config: peft.PeftConfig) -> None:
    record, plans = _record_in(config), []
    for target, part in formats.parts(model, record) if record else ():
        trained = formats.settings_for(target, part)
        now = target.settings() if target.state else None
        longest = max(trained.max_length or 0, (now and now.max_length) or 0) or None
        lengths = {"max_length": longest, "stock_length": target.stock_length}
        trained = dataclasses.replace(trained, **lengths)  # type: ignore[arg-type]
        found = {"tokenizer_length": trained.tokenizer_length, "separator": trained.separator}
        if now and dataclasses.replace(now, **lengths, **found) != trained:  # type: ignore[arg-type]
            warnings.warn(
                "This adapter was trained under other lfattn settings than its model has, so the "
                "model now gets the adapter's. Call lfattn.patch afterwards to change them.",
                stacklevel=2,
            )
        if now is None or dataclasses.replace(now, **found) != trained:  # type: ignore[arg-type]
            plans.append(Plan(target, trained))
    for plan in plans:
        plan.apply()


def around_prompted(model: peft.PeftModel, inputs: Inputs, stock: Stock) -> object:
    """PEFT lengthens `attention_mask` for its prompt. The prompt is global, so that all see it."""
    tokens = inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if tokens is None else tokens
    length = None if tokens is None else tokens.shape[1]
    mask, config = inputs.get("global_attention_mask"), model.active_peft_config
    prepends = config.is_prompt_learning and config.peft_type != peft.PeftType.PREFIX_TUNING
    if prepends and isinstance(mask, torch.Tensor) and mask.shape[-1] == length:
        prompt = config.num_virtual_tokens
        inputs["global_attention_mask"] = nn.functional.pad(mask, (prompt, 0), value=1)
    return stock.run(inputs)
