"""A pickle names only stock classes and `lfattn.hf.restore`. The rest of ours is plain data.

Stored pickles hold the words in these tables, so they stay. What they stand for may move.
"""

import pkgutil
from typing import Any

_RUNTIME = "lfattn.hf.runtime"
_VALUES = {
    "state": f"{_RUNTIME}.state:State",
    "settings": f"{_RUNTIME}.settings:restored",
    "layer": f"{_RUNTIME}.state:unpickled_layer",
    "tokenizer mark": "lfattn.hf.patching.encoding:Mark",
    "sharding": f"{_RUNTIME}.sequence:Sharding",
    "config": f"{_RUNTIME}.config_view:view_of",
    "module": f"{_RUNTIME}.subclass:unpickled",
    "instance": f"{_RUNTIME}.subclass:instance_of",
    "class": f"{_RUNTIME}.subclass:stock_class",
}
# What may stand around a method. `families` adds its own functions, by their rows.
ROLES = {
    "encoder": f"{_RUNTIME}.forward:around_encoder",
    "loading weights": f"{_RUNTIME}.state_dicts:around_loading",
    "buffers": f"{_RUNTIME}.placing:around_buffers",
    "head": f"{_RUNTIME}.forward:around_head",
    "feed-forward": f"{_RUNTIME}.slices:in_slices",
    "feature encoder": f"{_RUNTIME}.waveforms:in_slices",
    "global projections": f"{_RUNTIME}.projections:around_attention",
    "position table": f"{_RUNTIME}.table_rows:around_lookup",
    "torch attention": f"{_RUNTIME}.multihead:around_attention",
    "unpadded": f"{_RUNTIME}.unpadding:around_layer",
    "sharded encoder": f"{_RUNTIME}.sequence:around_encoder",
    "sharded head": f"{_RUNTIME}.sequence:around_head",
    "sharded token head": f"{_RUNTIME}.sequence:around_token_head",
    "prompted": "lfattn.hf.storage.adapters:around_prompted",
}


def restore(kind: str, fields: dict[str, Any]) -> object:
    return pkgutil.resolve_name(_VALUES[kind])(**fields)


restore.__module__ = "lfattn.hf"
