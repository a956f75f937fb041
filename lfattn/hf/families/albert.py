"""ALBERT runs one module for many layers, so each run must be told which layer it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutput

from lfattn.hf.state.family import Run
from lfattn.hf.surgery.subclass import Inputs, Stock

if TYPE_CHECKING:
    from transformers.models.albert.modeling_albert import AlbertTransformer


def schedule(config: PreTrainedConfig, attention: Sequence[nn.Module]) -> list[Run]:
    size = config.inner_group_num
    groups = enumerate(_groups(config))
    return [(attention[group * size + at], run) for run, group in groups for at in range(size)]


def run_layers(stack: AlbertTransformer, inputs: Inputs, _: Stock) -> BaseModelOutput:
    hidden = stack.embedding_hidden_mapping_in(inputs.pop("hidden_states"))
    mask = inputs.pop("attention_mask", None)
    for run, group in enumerate(_groups(stack.config)):
        hidden = stack.albert_layer_groups[group](hidden, mask, **inputs, lfattn_run=run)
    return BaseModelOutput(last_hidden_state=hidden)


def _groups(config: PreTrainedConfig) -> list[int]:
    runs = config.num_hidden_layers
    return [int(run / (runs / config.num_hidden_groups)) for run in range(runs)]
