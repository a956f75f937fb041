"""A patch, worked out in full before it is applied, so that a refusal changes nothing."""

import copy
import dataclasses
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.core.checks import MAX_LENGTH
from lfattn.core.torch_private import LOAD_WEIGHTS
from lfattn.hf.attention import projections
from lfattn.hf.forward import slices, waveforms
from lfattn.hf.forward.encoder import around_encoder
from lfattn.hf.forward.heads import KEYWORDS, around_head
from lfattn.hf.patching import entries, layers, state_dicts
from lfattn.hf.patching.target import FOREIGN_FORWARD, Target
from lfattn.hf.state.patched import LAYERS, SHARDING, STATE, State
from lfattn.hf.state.settings import Settings
from lfattn.hf.surgery import config_view, offload, subclass
from lfattn.hf.tokens import placing, table_rows, unpadding
from lfattn.hf.tokens.input_checks import NO_GLOBALS

# Heads that read each token's own output, and so never pool the first position.
_TOKEN_HEADS = ("ForMaskedLM", "ForQuestionAnswering", "ForTokenClassification")


class PatchPlan:
    """`task_models` are the other models that hold the same encoder."""

    def __init__(
        self, target: Target, settings: Settings, task_models: Sequence[PreTrainedModel] = ()
    ) -> None:
        target.check_unwrapped()
        self.target, self.settings, self.task_models = target, settings, task_models
        self.layers = layers.planned(settings, target.own_windows(), target.heads)
        self._check_rule()
        self._check_pooling()
        self.unpadded = self._unpadded_layers() if settings.unpad else []

        tables, stock = target.tables, settings.stock_length
        # The longest input, and the positions that the table will hold.
        self.reach = self.length = tables.length
        if stock is not None and settings.max_length is not None:
            self.reach = max(settings.max_length, stock)
            if tables.can_grow and not tables.is_wrapped:
                wanted = settings.table_length or self.reach
                self.length = tables.length if wanted == MAX_LENGTH else wanted
        held = self.length if (self.length or 0) < (self.reach or 0) else None
        self.settings = dataclasses.replace(settings, table_length=held)
        self._check_lengths()
        self.resize = tables.resized(self.length, stock or 1)
        self.projections = [self._projections(module) for module in target.attention]

    def apply(self) -> None:
        target, family, tables = self.target, self.target.family, self.target.tables
        config = strip(target, self.task_models)
        for name in family.pinned:
            if hasattr(target.attention[0], name):
                setattr(config, name, getattr(target.attention[0], name))
        self.resize(config)

        self._change_attention()
        self._change_layers()
        self._change_positions()
        if family.switch is not None:
            family.switch(target.encoder, True)

        spare = None if tables.limit is None else tables.spare
        state = State(
            settings=self.settings,
            row=target.row,
            depth=len(self.layers),
            first_position=tables.first,
            is_absolute=tables.is_absolute,
            spare_positions=spare,
            added_projections=any(self.projections),
            table=tables.own,
            slices_types=any(name == "token_type_ids" for _, name in tables.buffers),
            may_pool=self.may_pool,
            text=family.text,
        )
        vars(target.encoder)[STATE] = state
        if len(subclass.forwards_of(target.encoder)) > 1:
            methods, beneath = {"forward": around_head}, around_encoder
            subclass.extend(target.encoder, methods, KEYWORDS, beneath)
        else:
            subclass.extend(target.encoder, {"forward": around_encoder}, KEYWORDS)
        entry = entries.of_encoder(Target(target.model))
        entries.attach(config, entry)
        for task_model in (target.model, *self.task_models):
            adopt(task_model, target.encoder, entry)

    def _change_attention(self) -> None:
        target, family = self.target, self.target.family
        for module in target.encoder.modules():
            if _holds_config(module):
                vars(module)["config"] = config_view.view_of(vars(module)["config"])
            for key, around in family.methods.items():
                owner, _, name = key.rpartition(".")
                classes = [cls.__name__ for cls in type(module).__mro__]
                if hasattr(type(module), name) and (not owner or owner in classes):
                    subclass.extend(module, {name: around})
        for (module, run), layer in zip(target.runs(), self.layers, strict=True):
            vars(module).setdefault(LAYERS, {})[run] = layer
        for module, added in zip(target.attention, self.projections, strict=True):
            for name, projection in added.items():
                module.add_module(name, projection)
            if family.forward or added:
                subclass.extend(module, {"forward": family.forward or projections.around_attention})
        if any(self.projections):  # the copies have each adapter's layers too
            for adapter in getattr(target.model, "peft_config", {}).values():
                projections.adapt_too(adapter, target.attention[0])

    def _change_layers(self) -> None:
        slices.prepare(self.target.encoder)
        if not self.target.family.text:
            waveforms.prepare(self.target.model)
        for module in self.unpadded:
            subclass.extend(module, {"forward": unpadding.around_layer})

    def _change_positions(self) -> None:
        target, family, tables = self.target, self.target.family, self.target.tables
        if family.table is not None:
            table = getattr(target.encoder, family.table.name)
            subclass.extend(table, {"forward": family.table.forward})
        if self.settings.table_length is None or not (period := self.settings.stock_length):
            return
        tables.lengthen_lookups(period, self.settings.is_sinusoid, target.is_placed)
        if family.appends or target.signature.is_foreign or not target.takes_positions:
            for module, _ in tables.buffers:
                subclass.extend(module, {"__getattr__": placing.around_buffers})
        if hasattr(target.encoder, LOAD_WEIGHTS):
            subclass.extend(target.encoder, {LOAD_WEIGHTS: state_dicts.around_loading})

    @property
    def may_pool(self) -> bool:
        names = [type(x).__name__ for x in (self.target.model, *self.task_models)]
        reads_each = all(any(task in name for task in _TOKEN_HEADS) for name in names)
        return _pools_first(self.target) and not reads_each

    def _check_pooling(self) -> None:
        target, reason = self.target, self.target.family.appends
        if not _pools_first(target):
            reason = "its heads don't read the first token of a text"
        elif target.signature.is_foreign:
            reason = FOREIGN_FORWARD
        if self.settings.pooling == "mean" and reason is not None:
            raise target.refusal(f'pooling="mean" can\'t be honoured, as {reason}. Leave it out')

    def _projections(self, module: nn.Module) -> dict[str, nn.Module]:
        names, state = projections.names_in(module), self.target.state
        if not self.settings.global_projections:
            return {}
        if not self.target.family.text or self.target.family.appends:
            raise self.target.refusal("global_projections=True is for models that read text alone")
        if not names:
            raise self.target.refusal("global_projections=True needs separate linear projections")
        if projections.has_global(module) and not (state and state.added_projections):
            return {}  # it has its own
        return {
            name + projections.SUFFIX: getattr(module, name + projections.SUFFIX, None)
            or offload.resident_copy(getattr(module, name))
            for name in names
        }

    def _unpadded_layers(self) -> list[nn.Module]:
        target, modules = self.target, self.target.layer_modules()
        reason = target.family.needs_padding or target.family.appends
        if not target.family.text:
            reason = "it takes no padded text"
        elif target.signature.is_foreign:
            reason = FOREIGN_FORWARD
        elif any(x.pattern is not None and x.pattern.block > 1 for x in self.layers):
            reason = "with block=, the blocks' edges would move with the padding"
        elif getattr(target.config, "chunk_size_feed_forward", 0):
            reason = "chunk_size_feed_forward must divide the number of tokens"
        elif reason is None and not (modules and all(map(subclass.can_extend, modules))):
            reason = "its layers are not plain members of a ModuleList"
        if reason is not None:
            raise target.refusal(f"unpad=True can't be honoured, as {reason}. Leave it out")
        return modules

    def _check_lengths(self) -> None:
        target, tables, trained = self.target, self.target.tables, self.settings.trained_length
        if self.reach != tables.length and not tables.can_grow and tables.limit is not None:
            raise target.refusal(
                f"its scaled rotary positions fix its length at {tables.limit}. Leave max_length "
                "out"
            )
        if self.settings.table_length and tables.is_wrapped and not target.is_placed:
            raise target.refusal(
                "its position table is adapted or quantised, so it can't be lengthened. Patch the "
                "model before that"
            )
        if trained is None:
            return
        if tables.limit and trained > (self.reach or 0):
            raise ValueError(
                f"trained_length is {trained}, but the position table holds {self.reach}. "
                "Give the longest input that the weights were trained on."
            )
        if tables.is_absolute and not target.is_placed:
            raise target.refusal(
                "its forward takes no position_ids, so its positions can't be made to repeat. "
                "Leave trained_length out"
            )

    def _check_rule(self) -> None:
        rule = self.settings.global_tokens
        if rule not in (self.settings.rule, "ends") and self.target.family.text:
            raise ValueError(
                f"global_tokens={rule!r} needs window=, since this model has windows and a rule "
                "of its own. Or pass global_attention_mask= with each call."
            )
        family = self.target.family
        if rule != "none" and family.needs_band(self.target.config):
            raise self.target.refusal(f"{NO_GLOBALS}. Leave global_tokens out")
        if family.rule == "class" and rule not in ("class", "ends", "first", "first_text", "none"):
            raise ValueError(f"global_tokens={rule!r} is for text. Use 'class', 'first' or 'none'.")
        has_short = self.settings.full_length and isinstance(self.settings.window, int)
        if self.settings.balance and not (has_short and self.target.can_balance):
            raise ValueError(
                "The balance is for a text model that was trained with full attention, and a "
                "patch that keeps that for short documents. Leave out the pattern or balance."
            )
        size = getattr(self.target.config, "vocab_size", 0)
        if not isinstance(rule, str) and (outside := [x for x in rule if not 0 <= x < size]):
            raise ValueError(
                f"global_tokens holds id {outside[0]}, outside the vocabulary of {size}. "
                "Take ids from the model's tokenizer."
            )


def _pools_first(target: Target) -> bool:
    """A two-way decoder is often padded on the left, to pool its last token."""
    is_encoder = not (target.family.causal or target.model.config.is_encoder_decoder)
    return target.family.text and is_encoder and not target.is_two_way_decoder


def adopt(task_model: PreTrainedModel, encoder: nn.Module, entry: entries.Entry) -> None:
    entries.attach(task_model.config, entry)
    if task_model is not encoder:
        subclass.extend(task_model, {"forward": around_head}, KEYWORDS)


def undo(target: Target, task_models: Sequence[PreTrainedModel] = ()) -> None:
    target.check_unwrapped()
    resize = target.tables.resized(target.stock_length, 1)
    resize(strip(target, task_models))


def strip(target: Target, task_models: Sequence[PreTrainedModel] = ()) -> PreTrainedConfig:
    """Undo all of a patch but the positions. Returns the encoder's config, no longer shared."""
    if target.state is not None and target.family.switch is not None:
        target.family.switch(target.encoder, False)
    if target.state is not None and target.state.added_projections:
        for module in filter(projections.has_global, target.attention):
            for name in projections.names_in(module):
                delattr(module, name + projections.SUFFIX)

    models, tables = (target.model, *task_models), target.tables
    before = [] if target.family.text else waveforms.feature_encoders(target.model)
    for module in (*models, *before, *target.encoder.modules(), *tables.tables, *tables.copies):
        subclass.restore(module)
        for name in (STATE, LAYERS, SHARDING, table_rows.BEYOND):
            vars(module).pop(name, None)
        if _holds_config(module):
            vars(module)["config"] = config_view.viewed(vars(module)["config"])

    # A patched encoder's config is a copy already, which a wrapper may have come to hold.
    copies: dict[int, object] = {id(target.config): target.config} if target.state else {}
    for module in dict.fromkeys(module for model in models for module in model.modules()):
        # A view that is left belongs to another encoder, patched on its own.
        if _holds_config(module) and not subclass.is_extended(module.config):
            config = copy.deepcopy(vars(module)["config"], copies)
            vars(module)["config"] = entries.detach(config, "eager")
    return copy.deepcopy(target.config, copies)


def _holds_config(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), PreTrainedConfig)
