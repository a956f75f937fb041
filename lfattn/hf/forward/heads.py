"""What a head does around its `forward`: pass our keywords on, and check its adapters."""

from typing import Any

from torch import Tensor, nn

from lfattn.hf.forward import readers
from lfattn.hf.state.family import FAMILIES, TEXT
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens import input_checks, packing
from lfattn.hf.tokens.scope import Scope, Slot

KEYWORDS = ("global_attention_mask", "seq_idx")
_FOR_ENCODER = (*KEYWORDS, "cu_seq_lens_q")
OURS = (*_FOR_ENCODER, "cu_seq_lens_k", "max_length_q", "max_length_k")


class _HeadCall(Scope):
    """The keywords that a head was given for its encoder, and may not pass on."""

    def __init__(self, keywords: Inputs) -> None:
        super().__init__(1)
        self.keywords, self.runs, self.deliveries = keywords, 0, 0


_HEAD_CALLS = Slot()


def around_head(head: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """Also stands around a subclass's `forward` that calls the encoder's through `super()`."""
    input_checks.refuse_old_exporter()
    input_checks.check_adapters(head)
    names, takes_any, is_foreign = stock.signature
    family = FAMILIES.get(getattr(getattr(head, "config", None), "model_type", ""), TEXT)
    if family.read_head is not None and not is_foreign:
        family.read_head(head, inputs)
    if "decoder_input_ids" in names:
        packing.refuse_decoder(inputs)
    ours = {x: inputs[x] for x in _FOR_ENCODER if x not in names and inputs.get(x) is not None}
    sees_them = is_foreign and takes_any
    if not sees_them:
        inputs = {k: x for k, x in inputs.items() if k in names or k not in _FOR_ENCODER}

    def run_head() -> object:
        return readers.hiding_padding(head, inputs, stock)

    if not ours or inputs.get("encoder_outputs") is not None:
        return run_head()
    call = _HeadCall(ours)
    result = _HEAD_CALLS.run(call, run_head, inputs)
    if call.runs != 1 and (call.deliveries or not sees_them):
        raise ValueError(
            f"{next(iter(ours))} fits one run of the encoder, and this head made "
            f"{call.runs}. Add it to the head's forward, and pass it to the encoder there."
        )
    return result


def hand_to_encoder(inputs: Inputs) -> None:
    head = _HEAD_CALLS.read()
    if isinstance(head, _HeadCall):
        head.count_reader()
        missing = {name: x for name, x in head.keywords.items() if inputs.get(name) is None}
        inputs.update(missing)
        head.runs, head.deliveries = head.runs + 1, head.deliveries + len(missing)


def around_adapted(model: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """For one that has no `forward` of ours, and adapters that were trained on another patch."""
    input_checks.check_adapters(model)
    return stock.run(inputs)


def around_prompted(model: Any, inputs: Inputs, stock: Stock) -> object:
    """PEFT lengthens `attention_mask` for its prompt. The prompt is global, so that all see it."""
    tokens = input_checks.tokens_of(inputs)
    length = None if tokens is None else tokens.shape[1]
    input_checks.check_adapters(model.get_base_model(), model.active_adapter)
    mask, config = inputs.get("global_attention_mask"), model.active_peft_config
    prepends = config.is_prompt_learning and config.peft_type != "PREFIX_TUNING"
    if prepends and isinstance(mask, Tensor) and mask.shape[-1] == length:
        prompt = config.num_virtual_tokens
        inputs["global_attention_mask"] = nn.functional.pad(mask, (prompt, 0), value=1)
    return stock.run(inputs)
