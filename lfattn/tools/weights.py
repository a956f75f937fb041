"""Which weights a converted folder gets: all that its source had, and no made-up ones."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file


def left_out(
    model: PreTrainedModel, source: str, subfolder: str, scratch: Path
) -> dict[str, Tensor]:
    """The source's weights that the freshly loaded `model` has no place for, such as a pooler.

    transformers' own report is silent on those that a class expects to drop.
    """
    model.save_pretrained(scratch)  # under the names that files use
    kept = {*_read(str(scratch), "")}
    # A tied weight is saved under one of its names, and an old one may lack the model's prefix.
    kept = {_plain(name, model) for name in (*kept, *model.state_dict())}
    found = _read(source, subfolder).items()
    return {
        name: x.clone()
        for name, x in found
        if x.is_floating_point() and _plain(name, model) not in kept
    }


def trained(model: PreTrainedModel, missing: Collection[str]) -> dict[str, Tensor]:
    """Without those that loading drew at random, so that each load reports them as before."""
    return {name: x for name, x in model.state_dict().items() if name not in missing}


def _plain(name: str, model: PreTrainedModel) -> str:
    """As transformers reads it."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    return name.removeprefix(f"{model.base_model_prefix}.")


def _read(source: str, subfolder: str) -> dict[str, Tensor]:
    def path(name: str) -> str:
        return str(cached_file(source, name, subfolder=subfolder))

    for name in ("model.safetensors", "pytorch_model.bin"):
        with contextlib.suppress(OSError):
            return dict(load_state_dict(path(name)))
        with contextlib.suppress(OSError):
            shards = json.loads(Path(path(f"{name}.index.json")).read_bytes())["weight_map"]
            return {
                k: x
                for shard in {*shards.values()}
                for k, x in load_state_dict(path(shard)).items()
            }
    raise ValueError(f"{source} has no weights in safetensors or in pytorch_model.bin.")
