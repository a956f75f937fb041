"""What may be special about a model type. `lfattn.hf.models` fills in a row for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from lfattn.hf.runtime.subclass import Around, Inputs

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
    schedule: Callable[[PreTrainedConfig, Sequence[nn.Module]], list[Run]] | None = None

    # Its encoder.
    within: str | None = None  # the submodule to patch, in a model with several encoders
    methods: Mapping[str, Around] = {}  # by "method" or "Class.method", on any module of it
    run: Callable[[Any, Inputs], object] | None = None  # in place of its forward
    switch: Callable[[nn.Module, bool], None] | None = None  # told when it is patched or unpatched
    refuses: Objection | None = None
    needs_window: Objection | None = None
    needs_padding: str | None = None  # why its layers can't run on documents laid end to end
    needs_whole: str | None = None  # why it can't run on a slice of the sequence
    layer: str | None = None  # its layers' class, if other list members stand around them
    by_token: Mapping[str, int] = {}  # its layers' unusual arguments, and their tokens' dimension

    # Its inputs.
    text: bool = True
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


UNKNOWN = Family()
FAMILIES: dict[str, Family] = {}
