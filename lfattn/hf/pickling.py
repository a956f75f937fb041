"""A pickle names only stock classes and `lfattn.hf.restore`. The rest of ours is plain data.

Stored pickles hold the words in these tables, so they stay. What they stand for may move.
"""

import pkgutil
from typing import Any

_VALUES = {
    "state": "lfattn.hf.state.patched:State",
    "settings": "lfattn.hf.state.settings:restored",
    "layer": "lfattn.hf.state.patched:unpickled_layer",
    "tokenizer mark": "lfattn.hf.limits.encoding:Mark",
    "sharding": "lfattn.hf.forward.sequence:Sharding",
    "config": "lfattn.hf.surgery.config_view:view_of",
    "module": "lfattn.hf.surgery.subclass:unpickled",
    "instance": "lfattn.hf.surgery.subclass:instance_of",
    "class": "lfattn.hf.surgery.subclass:stock_class",
}
# What may stand around a method. `families` adds its own functions, by their rows.
ROLES = {
    "encoder": "lfattn.hf.forward.encoder:around_encoder",
    "loading weights": "lfattn.hf.patching.state_dicts:around_loading",
    "buffers": "lfattn.hf.tokens.placing:around_buffers",
    "head": "lfattn.hf.forward.heads:around_head",
    "feed-forward": "lfattn.hf.forward.slices:in_slices",
    "feature encoder": "lfattn.hf.forward.waveforms:in_slices",
    "global projections": "lfattn.hf.attention.projections:around_attention",
    "position table": "lfattn.hf.tokens.table_rows:around_lookup",
    "torch attention": "lfattn.hf.attention.multihead:around_attention",
    "unpadded": "lfattn.hf.tokens.unpadding:around_layer",
    "sharded encoder": "lfattn.hf.forward.sequence:around_encoder",
    "sharded head": "lfattn.hf.forward.sequence:around_head",
    "sharded token head": "lfattn.hf.forward.sequence:around_token_head",
    "adapted": "lfattn.hf.forward.heads:around_adapted",
    "prompted": "lfattn.hf.forward.heads:around_prompted",
}


def restore(kind: str, fields: dict[str, Any]) -> object:
    return pkgutil.resolve_name(_VALUES[kind])(**fields)


restore.__module__ = "lfattn.hf"
