"""What may be special about a model type. `families/table.py` has a row for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from lfattn.hf.surgery.subclass import Around, Inputs

Reach = tuple[int, int]  # keys to the left and to the right
Edit = Callable[[Any, Inputs], None]  # changes a module's arguments in place
Objection = Callable[[PreTrainedConfig], str | None]  # a reason, for some configs
# An attention module, and which of its runs within one call of the encoder is meant.
Run = tuple[nn.Module, int]


class Table(NamedTuple):
    """The position table of an encoder that takes no `position_ids`."""

    name: str
    forward: Around


class Family(NamedTuple):
    # Its attention.
    attention: tuple[str, ...] = ()  # its own attention classes; none if it uses the interface
    forward: Around | None = None  # for those
    own_window: Callable[[nn.Module], Reach | None] | None = None  # of an attention module
    causal: bool = False
    banded: bool = False  # it returns its attention weights as Longformer does
    averages_padding: bool = False  # it masks the rows of padding too, which makes them uniform
    reads_padding: bool = False  # something after attention may read its outputs at padding
    schedule: Callable[[PreTrainedConfig, Sequence[nn.Module]], list[Run]] | None = None

    # Its encoder.
    within: str | None = None  # the submodule to patch, in a model with several encoders
    methods: Mapping[str, Around] = {}  # by "method" or "Class.method", on any module of it
    run: Around | None = None  # in place of its forward
    switch: Callable[[nn.Module, bool], None] | None = None  # told when it is patched or unpatched
    refuses: Objection | None = None
    needs_window: Objection | None = None
    needs_band: Callable[[PreTrainedConfig], bool] = lambda _: False  # it can have no global tokens
    needs_padding: str | None = None  # why its layers can't run on documents laid end to end
    needs_whole: str | None = None  # why it can't run on a slice of the sequence
    layer: str | None = None  # its layers' class, if other list members stand around them
    by_token: Mapping[str, int] = {}  # its layers' unusual arguments, and their tokens' dimension

    # Its inputs.
    text: bool = True  # if not, its mask is the one that reaches attention, after any subsampling
    rule: str = "ends"  # its default `global_tokens`
    appends: str | None = None  # what it adds after its text, which then can't be laid out anew
    splits: bool = False  # with no attention mask, a jump in `position_ids` starts a document
    pools_by_mask: bool = False  # and has no other use for `attention_mask`
    read_masks: Edit | None = None
    read_head: Edit | None = None

    # Its positions.
    length: str = "max_position_embeddings"  # the config's name for its position table's size
    capped: bool | None = None  # whether that size limits the input; by default, if it has a table
    pinned: tuple[str, ...] = ()  # settings that would otherwise follow that size on reloading
    relative: bool = False  # its table is not indexed by a token's place in the input
    trained_length: Callable[[PreTrainedConfig], int] | None = None  # if not its table's length
    table: Table | None = None

    vouches: bool = True  # the row says all that matters, so `patch` needs no trial run


def _configured_window(module: nn.Module) -> Reach | None:
    """As transformers' two-way mask reads `sliding_window`."""
    config, at = getattr(module, "config", None), getattr(module, "layer_idx", None)
    reach, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    slides = not kinds or at is None or kinds[at] == "sliding_attention"
    return (reach, reach) if reach and slides else None


# The general routes. No config says how long the recordings were: this is 30 s at 50 frames each.
TEXT = Family(vouches=False, own_window=_configured_window)
NOT_TEXT = Family(
    vouches=False, text=False, rule="class", reads_padding=True, trained_length=lambda _: 1500
)
FAMILIES: dict[str, Family] = {}
