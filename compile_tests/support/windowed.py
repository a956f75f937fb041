"""Tiny models that have a window of their own, as their configs have it: causal or two-way."""

import contextlib
from unittest import mock

import torch
from transformers import CONFIG_MAPPING

from compile_tests.support.models import builder, loud, shrunk
from lfattn.backends import selection

WINDOW = 8
LONG = 530  # so long that layers with full attention may run on the op too
_SPECIAL = {}


def _special(config):
    known = config.to_dict()
    changes = {name: WINDOW for name in ("sliding_window", "attention_chunk_size") if name in known}
    if known.get("attention_chunk_size") is None:
        changes.pop("attention_chunk_size", None)
    if "use_sliding_window" in known:
        changes["use_sliding_window"] = True
    if changes and set(known.get("layer_types") or ()) == {"full_attention"}:
        changes["layer_types"] = ["sliding_attention", "full_attention"]
    if "max_position_embeddings" in known:
        changes["max_position_embeddings"] = 4096
    return changes | _SPECIAL.get(config.model_type, {})


def windowed_config(model_type, **changes):
    default = CONFIG_MAPPING[model_type]()
    return type(default)(**shrunk(default, _special) | _special(default) | changes)


def both(model_type, auto=None, **changes):
    """The model on lfattn, and with the same weights on eager attention."""
    build = builder(model_type) if auto is None else auto.from_config
    torch.manual_seed(0)
    ours = loud(build(windowed_config(model_type, **changes), attn_implementation="lfattn"))
    eager = build(windowed_config(model_type, **changes), attn_implementation="eager").eval()
    eager.load_state_dict(ours.state_dict())
    return ours, eager


@contextlib.contextmanager
def op_calls():
    """Collects the op's calls, also those of compiled code."""
    calls, forward = [], selection.forward

    def counted(call, *args):
        calls.append(call)
        return forward(call, *args)

    with mock.patch.object(selection, "forward", counted):
        yield calls
