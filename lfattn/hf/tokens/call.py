"""One call of a patched encoder. It holds the masks, and reaches each layer as an argument."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.core.call import Call, Masks
from lfattn.hf.state.patched import State
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens import masks
from lfattn.hf.tokens.input_checks import by_key
from lfattn.hf.tokens.scope import Scope, Slot
from lfattn.ops.weights import Copies

KEYWORD = "lfattn_call"


class Unpadded(NamedTuple):
    """A (batch, length) input as one row of T tokens."""

    places: Tensor  # (T,): in the flattened batch
    batch: int
    length: int
    masks: Masks  # (1, T)


class EncoderCall(Scope):
    def __init__(self, state: State, inputs: Inputs, splits: bool, is_foreign: bool) -> None:
        super().__init__(state.depth)
        self.state, self.inputs, self.splits, self.is_foreign = state, inputs, splits, is_foreign
        self.config: object = None  # the encoder's
        self.length = 0  # of a text, with its padding
        self.known_layout: masks.Layout | None = None
        self.positions: Tensor | None = None  # for a table that takes no `position_ids`
        self.copies: Copies | None = None  # of an input whose tokens are repeated or moved
        self.unpadded: Unpadded | None = None
        self.log_ratios: Tensor | None = None  # for `balance=True`
        self.wants_weights = False
        self.may_wait = False  # once, for a GPU, as the stock model would
        # For a rank that holds a slice of the sequence, in place of the op.
        self.across_ranks: Callable[[Call], tuple[Tensor, Tensor]] | None = None

    def read_layout(self, tokens: Tensor) -> masks.Layout:
        """Of a text. `tokens` is any tensor of shape (B, N, ...)."""
        layout = masks.read(self.inputs, tokens, self.state, self.splits, self.may_wait)
        if not torch.compiler.is_compiling():  # where a checkpointed layer may change nothing
            self.known_layout, self.may_wait = layout, False
        return layout

    def layout_at(self, query: Tensor, mask: Tensor | None, borders: object) -> masks.Layout:
        """Speech and images show their tokens, and their padding, only at attention."""
        if self.state.family.text:
            return self.known_layout or self.read_layout(query[:, 0])
        inputs = {"cu_seq_lens_q": borders} | self.inputs | {"attention_mask": by_key(mask)}
        return masks.read(inputs, query[:, 0], self.state, False, False)

    def note_attention(self) -> None:
        self.count_reader()
        if torch.compiler.is_compiling():
            was_traced(self.state.row, True)


_traced: set[str | None] = set()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def was_traced(row: str | None, now: bool = False) -> bool:
    """Whether Dynamo has ever met our attention in this family. It leaves nothing in the graph."""
    if now:
        _traced.add(row)
    return row in _traced


CALLS = Slot()


def given_call(arguments: Inputs) -> EncoderCall | None:
    """As `KEYWORD`, or in a family that passes on no keywords, in place of the mask."""
    for x in arguments.values():
        if isinstance(x, EncoderCall):
            return x
    return None


def running_call() -> EncoderCall | None:
    """For code that no argument of ours reaches."""
    call = CALLS.read()
    return call if isinstance(call, EncoderCall) else None


def current_call(arguments: Inputs | None = None) -> EncoderCall:
    call = given_call(arguments or {})
    call = running_call() if call is None else call
    if call is None:
        raise ValueError(
            "lfattn's attention was reached from outside a patched model. Call the whole model, "
            "or its base model, rather than its stack of layers."
        )
    return call
