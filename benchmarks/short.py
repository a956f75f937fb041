"""A bare patch beside stock on inputs that fit the stock model: two base-size layers, eager."""

from typing import Any

from benchmarks import models
from benchmarks.workload import Workload

_TWO = {"num_hidden_layers": 2}
_DEBERTA = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072} | {
    "relative_attention": True,
    "pos_att_type": ["c2p", "p2c"],
    "position_buckets": 256,
    "share_att_key": True,
    "position_biased_input": False,
}
_TYPES: dict[str, dict[str, Any]] = {
    "bert": _TWO,
    "mpnet": _TWO | {"max_position_embeddings": 514},
    "deberta-v2": _TWO | _DEBERTA,
}
MODELS = {
    f"{model_type}, {length}": (model_type, settings, length)
    for model_type, settings in _TYPES.items()
    for length in (128, 512)
}
report = models.report


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    return models.measure(base, rounds, MODELS)
