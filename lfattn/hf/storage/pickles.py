"""Opens the models that releases ad31d17 and 8d3167e pickled, which name our modules of then.

Later pickles name only `lfattn.hf.restore`.
"""

import pkgutil
import sys
import types
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from lfattn.hf.patching import plan
from lfattn.hf.patching.target import Target
from lfattn.hf.state.patched import STATE, State, patched_encoders
from lfattn.hf.state.settings import restored
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.config_view import viewed
from lfattn.hf.transformers_private import set_implementation, stock_implementation

# By each name in an old pickle, what stands for it now. None is for a function that isn't needed.
_MODELS, _RUNTIME, _HERE = "lfattn.hf.models", "lfattn.hf.runtime", __name__
_OLD_NAMES: dict[str, str | None] = {
    # ad31d17
    "lfattn.pattern:Pattern": "lfattn.core.pattern:Pattern",
    "lfattn.hf.attention:Layer": f"{_HERE}:_Record",
    "lfattn.hf.biases:deberta deberta_v2 first_argument mpnet_table nothing t5_table": None,
    "lfattn.hf.classes:_blank": f"{_HERE}:_blank",
    "lfattn.hf.configs:switched": f"{_HERE}:_stock_config",
    "lfattn.hf.encoder:Encoder": f"{_HERE}:_Record",
    "lfattn.hf.encoder:around_encoder around_head around_layer": None,
    "lfattn.hf.guards:check_saver": None,
    "lfattn.hf.own_attention:ibert lilt longt5 plain prophetnet roformer squeezebert": None,
    "lfattn.hf.own_attention:time_first": None,
    "lfattn.hf.projections:around_attention": None,
    "lfattn.hf.settings:Settings": f"{_HERE}:_Record",
    # 8d3167e. A module alone has the same names in it.
    "lfattn.core.pattern:Pattern": "lfattn.core.pattern",
    f"{_MODELS}.albert:run_layers": "lfattn.hf.families.albert",
    f"{_MODELS}.deberta:first_version second_version": "lfattn.hf.families.deberta",
    f"{_MODELS}.deberta:nothing": "lfattn.hf.families.deberta:the_call",
    f"{_MODELS}.longformer:attention": "lfattn.hf.families.longformer",
    f"{_MODELS}.own_attention:ibert lilt plain prophetnet": "lfattn.hf.families.own_attention",
    f"{_MODELS}.own_attention:roformer squeezebert time_first": "lfattn.hf.families.own_attention",
    f"{_MODELS}.position_tables:generated learned prophetnet": "lfattn.hf.families.position_tables",
    f"{_MODELS}.relative_bias:longt5 mpnet older_t5 t5": "lfattn.hf.families.relative_bias",
    f"{_RUNTIME}.config_view:view_of": "lfattn.hf.surgery.config_view",
    f"{_RUNTIME}.forward:around_encoder": "lfattn.hf.forward.encoder",
    f"{_RUNTIME}.forward:around_head": "lfattn.hf.forward.heads",
    f"{_RUNTIME}.projections:around_attention": "lfattn.hf.attention.projections",
    f"{_RUNTIME}.settings:Settings": f"{_HERE}:_Settings",
    f"{_RUNTIME}.state:Layer State": "lfattn.hf.state.patched",
    f"{_RUNTIME}.subclass:_blank": "lfattn.hf.surgery.subclass:blank",
    f"{_RUNTIME}.unpadding:around_layer": "lfattn.hf.tokens.unpadding",
    "lfattn.hf.storage.adapters:around_prompted": "lfattn.hf.forward.heads",
}


def install() -> None:
    """Every such pickle imports `lfattn.hf` first, and then finds these in `sys.modules`."""
    for old, new in _OLD_NAMES.items():
        path, _, names = old.partition(":")
        for each in (path.rpartition(".")[0], path):
            module = sys.modules.setdefault(each, types.ModuleType(each))
        for name in names.split():
            found = new and pkgutil.resolve_name(new if ":" in new else f"{new}:{name}")
            setattr(module, name, found)


class _Record:
    """Takes the place of a dataclass or a named tuple."""

    def __new__(cls, *fields: object) -> "_Record":
        return super().__new__(cls)


class _Settings:
    def __setstate__(self, fields: dict[str, Any]) -> None:
        settings = restored(**fields)
        vars(self).update(vars(settings))
        object.__setattr__(self, "__class__", type(settings))


def _stock_config(config: object) -> object:
    return config


def _blank(stock: type[nn.Module], *_: object) -> nn.Module:
    """Each module of ad31d17 is unpickled as a stock one. The encoder is then patched anew."""

    def restore(self: nn.Module, attributes: dict[str, Any]) -> None:
        self.__class__ = stock
        ours = [name for name in attributes if name.startswith(("lfattn_", "_lfattn_"))]
        old = {name: attributes.pop(name) for name in ours}
        self.__setstate__(attributes)
        if "lfattn_encoder" in old:
            vars(self)["_lfattn_pending"] = old["lfattn_encoder"]
        # A head is complete only after its encoder, and an encoder may not be a whole model.
        if isinstance(self, PreTrainedModel):
            _patch_again(self)
            _drop_missing_sdpa(self)

    return object.__new__(subclass.lookalike(stock, {"__setstate__": restore}))


def _drop_missing_sdpa(model: PreTrainedModel) -> None:
    """Under a transformers whose T5 has no SDPA yet, its stock layers would misread their masks."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and stock_implementation(part.config) == "sdpa":
            set_implementation(viewed(part.config), part.get_correct_attn_implementation(None))


def _patch_again(model: PreTrainedModel) -> None:
    pending = [
        vars(x).pop("_lfattn_pending") for x in model.modules() if "_lfattn_pending" in vars(x)
    ]
    if not pending and not patched_encoders(model):
        return
    target = Target(model)
    if pending:
        (old,) = pending
        set_implementation(target.config, old.stock_implementation)
        settings = restored(**vars(old.settings), every_layer=all(target.own_windows()))
        # Enough for `PatchPlan`, which works the rest out again.
        vars(target.encoder)[STATE] = State(
            settings=settings,
            row=target.row,
            depth=0,
            first_position=0,
            is_absolute=False,
            spare_positions=None,
            added_projections=bool(old.added),
        )
        target = Target(model)
    assert target.state is not None
    plan.PatchPlan(target, target.state.settings).apply()
