"""Encoders of base size with random weights."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedModel

from benchmarks.workload import Workload

DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 256,
    "max_relative_positions": 512,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}


def build(model_type: str, w: Workload, **settings: Any) -> PreTrainedModel:
    """`w` gives the heads. Its defaults make a base model."""
    width = w.heads * w.size
    sizes: dict[str, Any] = {"num_attention_heads": w.heads, "hidden_size": width}
    if model_type != "modernbert":
        sizes |= {"intermediate_size": 4 * width, "vocab_size": 1000}
    if model_type == "deberta-v2":
        sizes |= DEBERTA_V3 | {"num_hidden_layers": 12}
    if model_type == "longformer":
        sizes["attention_window"] = w.window
    torch.manual_seed(0)
    with torch.device(w.device):
        model: PreTrainedModel = AutoModel.from_config(
            AutoConfig.for_model(model_type, **sizes | settings)
        )
    model.to(w.torch_dtype).eval()
    return model


def text(w: Workload, *lengths: int) -> dict[str, Tensor]:
    """A batch of documents with these lengths, padded to the longest."""
    position = torch.arange(max(lengths), device=w.device)
    return {
        "input_ids": torch.randint(5, 1000, (len(lengths), max(lengths)), device=w.device),
        "attention_mask": (position < position.new_tensor(lengths)[:, None]).long(),
    }


def checked_difference(name: str, found: Tensor, expected: Tensor) -> float:
    difference = float((found.float() - expected.float()).norm() / expected.float().norm())
    if not difference < max(1e-4, 8 * torch.finfo(found.dtype).eps):
        raise AssertionError(f"{name} is off by {difference:.2g}, so it is not timed.")
    return difference
