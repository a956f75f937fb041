"""The parts of one model that a patch touches, as they are at this moment."""

import dataclasses
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.core.errors import UnsupportedModelError
from lfattn.hf.attention.projections import head_count
from lfattn.hf.families.table import REFUSED
from lfattn.hf.patching import layers
from lfattn.hf.patching.tables import Tables, check_wrappers, unwrapped
from lfattn.hf.state.family import FAMILIES, NOT_TEXT, TEXT, Family, Reach, Run
from lfattn.hf.state.patched import Layer, layers_of, state_of
from lfattn.hf.state.settings import Settings
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.config_view import viewed
from lfattn.hf.tokens.input_checks import TWO_WAY

_SOUND = {"input_features", "input_values"}
_INPUTS = {"input_ids", "past_values", "pixel_values", "pixel_values_videos", *_SOUND}
# The general route for text reads the first of these.
_WINDOW_SETTINGS = ("sliding_window", "local_attention", "attention_window", "attention_chunk_size")
_FOR_DECODERS = 'For a decoder with a window, attn_implementation="lfattn" gives its outputs faster'
FOREIGN_FORWARD = "its forward is not transformers' own, and may change the mask or the tokens"


class DecoderError(UnsupportedModelError):
    """The model has no encoder."""


class Target:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        check_wrappers(model)
        side, decoder = sides(model)
        self.type = _type_of(model, side)
        self.row = self.type if self.type in FAMILIES else None
        self.family = FAMILIES.get(self.type, TEXT)
        for name, module in model.named_modules():
            if unwrapped(name).rpartition(".")[2] == self.family.within:
                side = module
                break
        self.attention = _attention_in(side, self.family)
        # A row describes transformers' own code, not a remote model that borrows its type's name.
        if self.row is None or not self._fits_row():
            self.row, self.family, self.attention = None, TEXT, _attention_in(side, TEXT)
            if self.type in REFUSED and not (self.attention and self.has_foreign_attention):
                raise self.refusal(REFUSED[self.type])

        self.encoder = self._innermost(side)
        if self.row is None and not _reads_text(self.encoder):
            self.family = NOT_TEXT
        self.state = state_of(self.encoder)
        self.config: PreTrainedConfig = viewed(vars(self.encoder).get("config", model.config))
        self._check()
        tied = decoder is not None and getattr(decoder, "config", model.config) is self.config
        self.decoder = decoder if tied else None
        self.tables = Tables(self.encoder, self.decoder, self.config, self.family, self.state)
        length = self.tables.length
        stock = self.state.settings.stock_length if self.state else length
        self.stock_length = min(stock, length) if stock and length else stock

    @property
    def is_vouched_for(self) -> bool:
        return self.family.vouches and not self.has_foreign_attention

    @property
    def is_two_way_decoder(self) -> bool:
        flag = getattr(self.config, "use_bidirectional_attention", None)
        return getattr(self.config, "is_causal", None) is False or flag is True

    @property
    def has_foreign_attention(self) -> bool:
        return not all(type(x).__module__.startswith("transformers.") for x in self.attention)

    @property
    def signature(self) -> subclass.Signature:
        """Of the `forward` that runs the layers."""
        return subclass.signature_of(subclass.forwards_of(self.encoder)[-1].forward)

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in self.signature.names or self.family.table is not None

    @property
    def is_placed(self) -> bool:
        """Whether its positions are absolute, and we can choose them."""
        return self.tables.is_absolute and self.takes_positions

    @property
    def can_balance(self) -> bool:
        family = self.family
        return family.text and not (family.causal or family.appends or any(self.own_windows()))

    @property
    def hears(self) -> bool:
        """Whether its input is sound."""
        is_sound = not _SOUND.isdisjoint(self.signature.names)
        return is_sound or self.model.main_input_name in _SOUND

    @property
    def heads(self) -> int:
        try:
            return head_count(self.attention[0])
        except AttributeError:
            return head_count(self.encoder)

    def runs(self) -> list[Run]:
        """One for each layer."""
        if self.family.schedule is not None:
            return self.family.schedule(self.config, self.attention)
        return [(module, 0) for module in self.attention]

    def layer_modules(self) -> list[nn.Module]:
        """The outermost members of module lists that hold attention."""
        if self.family.layer is not None:
            return [x for x in self.encoder.modules() if type(x).__name__ == self.family.layer]
        found: dict[nn.Module, None] = {}
        attention = set(self.attention)
        seen: set[nn.Module] = set()
        for stack in (x for x in self.encoder.modules() if isinstance(x, nn.ModuleList)):
            for member in stack:
                within = set() if member is None else attention.intersection(member.modules())
                if within - seen:
                    # Beneath a checkpointing or compiling wrapper, which passes its arguments on.
                    names = member.named_modules()
                    found[[x for name, x in names if not unwrapped(name)][-1]] = None
                    seen |= within
        return list(found) if seen == attention and attention.isdisjoint(found) else []

    def own_windows(self) -> list[Reach | None]:
        find = self.family.own_window
        return [None if find is None else find(module) for module, _ in self.runs()]

    def layers(self) -> list[Layer | None]:
        return [layers_of(module).get(run) for module, run in self.runs()]

    def settings(self) -> Settings:
        """What would give a stock model of this shape the attention that this one has now."""
        assert self.state is not None
        asked = self.state.settings
        length, reach, held = self.tables.length, asked.max_length, asked.table_length
        if length and self.tables.can_grow:
            is_held = held is not None and length < (reach or 0)
            reach, held = (reach, length) if is_held else (length, None)
        return dataclasses.replace(
            asked,
            layers=layers.exceptions(asked, self.own_windows(), self.layers()),
            max_length=reach,
            table_length=held,
            stock_length=self.stock_length,
        )

    def refusal(self, reason: str, kind: type[Exception] = UnsupportedModelError) -> Exception:
        return kind(f"lfattn can't patch this {self.type!r} model: {reason}.")

    def _fits_row(self) -> bool:
        if not self.attention:
            return False
        try:
            return self.family.own_window is None or bool(
                [*map(self.family.own_window, self.attention)]
            )
        except AttributeError:
            return False

    def _innermost(self, side: nn.Module) -> nn.Module:
        """The last module on the way down that takes the input and holds every attention module."""
        found, attention = side, set(self.attention)
        for name, module in side.named_modules():
            forwards = (subclass.signature_of(cls.forward) for cls in subclass.forwards_of(module))
            holds_all = attention and attention <= set(module.modules())
            arguments = (x for forward in forwards for x in forward.names)
            if not unwrapped(name) or (holds_all and not _INPUTS.isdisjoint(arguments)):
                found = module
        return found

    def _check(self) -> None:
        family, config = self.family, self.config
        if reason := family.refuses and family.refuses(config):
            raise self.refusal(reason)
        if not self.attention:
            names = (type(x).__name__ for x in self.encoder.modules())
            if not any("Attention" in name or "Attn" in name for name in names):
                raise self.refusal(f"its {type(self.encoder).__name__} has no attention layers")
            raise self.refusal(
                "lfattn has no row for it, and it doesn't use transformers' attention interface"
            )
        inner = (m for m in self.encoder.modules() if isinstance(m, PreTrainedModel))
        parts = {frozenset(self.attention).intersection(m.modules()) for m in inner}
        if len(parts - {frozenset(), frozenset(self.attention)}) > 1:
            raise self.refusal("it holds several models. Patch each encoder on its own")
        causal = any(getattr(m, "is_causal", False) for m in self.attention)
        if getattr(config, "is_decoder", False):
            reason = "it is set up as a decoder, and only encoders are patched"
        elif causal and not (family.causal or self.is_two_way_decoder):
            reason = f"its attention is marked causal, as a decoder's is. {TWO_WAY}"
        if reason:
            raise self.refusal(f"{reason}. {_FOR_DECODERS}", DecoderError)
        if not self.is_vouched_for and not (family.vouches and family.own_window):
            for name in _WINDOW_SETTINGS[bool(family.own_window) :]:
                if getattr(config, name, None):
                    raise self.refusal(
                        f"its config sets {name}, which each model reads its own way"
                    )

    def check_unwrapped(self) -> None:
        touched = {self.model, self.encoder, *self.attention}
        for module in (self.model, *self.encoder.modules()):
            is_ours = module in touched or subclass.arounds(module) - set(subclass.OPTIONAL)
            if is_ours and not subclass.can_extend(module):
                name = type(module).__name__
                raise self.refusal(f"another library has wrapped its {name}. Patch it before that")


def sides(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """A seq2seq model's encoder and decoder. Any other model is all encoder."""
    for module in model.modules():
        children = dict(module.named_children())
        for prefix in ("", "text_"):
            if f"{prefix}encoder" in children and f"{prefix}decoder" in children:
                return children[f"{prefix}encoder"], children[f"{prefix}decoder"]
    # A masked autoencoder has its decoder beside its base model.
    return getattr(model, "base_model", model) if hasattr(model, "decoder") else model, None


def _reads_text(encoder: nn.Module) -> bool:
    forwards = (subclass.signature_of(cls.forward) for cls in subclass.forwards_of(encoder))
    names = {name for forward in forwards for name in forward.names} - {"args", "kwargs"}
    return "input_ids" in names or not names


def _type_of(model: PreTrainedModel, side: nn.Module) -> str:
    """A wrapper, such as EncoderDecoderModel, goes by its encoder. So does a head given another."""
    inner = [m for m in side.modules() if isinstance(m, PreTrainedModel)]
    types = [m.config.model_type for m in (model, *(inner if side is not model else ()))]
    known = [name for name in types if name in FAMILIES or name in REFUSED]
    rows = [state.row for state in map(state_of, side.modules()) if state and state.row]
    return (rows or known or types)[0]


def _attention_in(side: nn.Module, family: Family) -> list[nn.Module]:
    def matches(module: nn.Module) -> Iterator[bool]:
        if family.attention:
            return (cls.__name__ in family.attention for cls in type(module).__mro__)
        forwards = subclass.forwards_of(module)
        return ("ALL_ATTENTION_FUNCTIONS" in subclass.names_used(cls) for cls in forwards)

    return [module for module in side.modules() if any(matches(module))]
