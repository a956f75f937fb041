"""A reader's best span must not lie in padding, whose logits a long input leaves meaningless."""

from typing import Any

from torch import Tensor, nn
from transformers.loss.loss_utils import ForQuestionAnsweringLoss

from lfattn.hf.state.patched import state_of
from lfattn.hf.surgery.subclass import Inputs, Stock, forwards_of, names_used
from lfattn.hf.tokens import masks
from lfattn.hf.tracing import as_flag, is_known

_NEVER = -10_000.0  # finite in float16
_LABELS = ("start_positions", "end_positions")


def hiding_padding(head: Any, inputs: Inputs, stock: Stock) -> object:
    """Runs any head. The loss of a reader is worked out again from its masked logits."""
    signature, run = stock.signature, stock.run
    is_reader = _LABELS[0] in signature.names and "p_mask" not in signature.names
    mask = inputs.get("attention_mask")
    if not (is_reader and isinstance(mask, Tensor)) or signature.is_foreign:
        return run(inputs)
    state = state_of(head.base_model) if hasattr(head, "qa_outputs") else None
    if state is None or is_known((fits := masks.fits(state, mask.shape[-1])) == 1):
        return run(inputs)
    result = run(inputs | dict.fromkeys(_LABELS))
    # An image's patches may follow the text.
    hidden = nn.functional.pad(
        (mask == 0) & ~as_flag(fits, mask), (0, result[0].shape[1] - mask.shape[1])
    )
    start, end = (x.masked_fill(hidden.to(x.device), _NEVER) for x in result[:2])
    # Only some heads divide their loss by Trainer's count.
    count = inputs.get("num_items_in_batch")
    if count is not None and "loss_function" not in names_used(forwards_of(head)[-1]):
        count = None
    loss = ForQuestionAnsweringLoss(start, end, *map(inputs.get, _LABELS), num_items_in_batch=count)
    if isinstance(result, tuple):
        return (*([] if loss is None else [loss]), start, end, *result[2:])
    return type(result)(**{**result, "loss": loss, "start_logits": start, "end_logits": end})
