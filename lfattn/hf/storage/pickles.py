"""Opens the models that release ad31d17 pickled, which name modules that are no more.

Each of its modules is unpickled as a stock one. The encoder is then patched anew.
"""

import sys
import types
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from lfattn.hf.patching import plan
from lfattn.hf.patching.target import Target
from lfattn.hf.runtime import subclass
from lfattn.hf.runtime.config_view import viewed
from lfattn.hf.runtime.settings import restored
from lfattn.hf.runtime.state import STATE, State, patched_encoders
from lfattn.hf.runtime.transformers_private import set_implementation, stock_implementation

# The functions that its subclasses were made from. None of them is needed to read a pickle.
_FUNCTIONS = {
    "biases": "t5_table mpnet_table first_argument nothing deberta deberta_v2",
    "encoder": "around_head around_encoder around_layer",
    "guards": "check_saver",
    "own_attention": "plain time_first prophetnet longt5 roformer squeezebert ibert lilt",
    "projections": "around_attention",
}


class _Record:
    """Takes the place of a dataclass or a named tuple."""

    def __new__(cls, *fields: object) -> "_Record":
        return super().__new__(cls)


def install() -> None:
    names: dict[str, dict[str, object]] = {
        name: dict.fromkeys(functions.split()) for name, functions in _FUNCTIONS.items()
    }
    names["encoder"]["Encoder"] = _Record
    names["attention"], names["settings"] = {"Layer": _Record}, {"Settings": _Record}
    names["classes"], names["configs"] = {"_blank": _blank}, {"switched": lambda config: config}
    for name, members in names.items():
        module = sys.modules[f"lfattn.hf.{name}"] = types.ModuleType(f"lfattn.hf.{name}")
        vars(module).update(members)


def _blank(stock: type[nn.Module], *_: object) -> nn.Module:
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
