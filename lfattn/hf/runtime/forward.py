"""What a patched model does around its stock `forward`: check the input, and open the scopes."""

from typing import Any

import torch
from torch import Tensor, nn

from lfattn.core.dependencies import changed
from lfattn.hf.runtime import (
    balance,
    batches,
    copies,
    input_checks,
    packing,
    placing,
    readers,
    subclass,
    unpadding,
)
from lfattn.hf.runtime.call import CALLS, EncoderCall
from lfattn.hf.runtime.family import FAMILIES, TEXT
from lfattn.hf.runtime.scope import Scope, Slot
from lfattn.hf.runtime.state import STATE, State, layers_of
from lfattn.hf.runtime.subclass import Inputs, Stock
from lfattn.hf.runtime.transformers_private import stock_implementation

KEYWORDS = ("global_attention_mask", "seq_idx")
_FOR_ENCODER = (*KEYWORDS, "cu_seq_lens_q")
_OURS = (*_FOR_ENCODER, "cu_seq_lens_k", "max_length_q", "max_length_k")


class _HeadCall(Scope):
    """The keywords that a head was given for its encoder, and may not pass on."""

    def __init__(self, keywords: Inputs) -> None:
        super().__init__(1)
        self.keywords, self.runs, self.deliveries = keywords, 0, 0


_HEAD_CALLS = Slot()


def around_head(head: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """Also stands around a subclass's `forward` that calls the encoder's through `super()`."""
    input_checks.refuse_old_exporter()
    input_checks.warn_of_adapters(head)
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
    result = _HEAD_CALLS.run(call, run_head)
    if call.runs != 1 and (call.deliveries or not sees_them):
        raise ValueError(
            f"{next(iter(ours))} fits one run of the encoder, and this head made "
            f"{call.runs}. Add it to the head's forward, and pass it to the encoder there."
        )
    return result


def around_encoder(encoder: nn.Module, inputs: Inputs, stock: Stock) -> object:
    take_from_head(inputs)
    if groups := batches.groups(encoder, inputs, stock):
        parts = (batches.taken(inputs, x) for x in groups)
        # Apart from the head's call, which counts one run, and has keywords for the whole batch.
        runs: Any = _HEAD_CALLS.run(
            Scope(0), lambda: [around_encoder(encoder, x, stock) for x in parts]
        )
        return batches.joined(runs, groups, inputs["attention_mask"])
    return run(encoder, *prepare(encoder, inputs, stock), stock)


def prepare(encoder: nn.Module, inputs: Inputs, stock: Stock) -> tuple[EncoderCall, Inputs]:
    """Checks the input. Returns the call, and the arguments for the stock `forward`."""
    input_checks.refuse_old_exporter()
    input_checks.warn_of_adapters(encoder)
    state: State = getattr(encoder, STATE)
    family, (names, _, is_foreign) = state.family, stock.signature
    input_checks.refuse_options(inputs, family.causal)
    passed = {k: x for k, x in inputs.items() if k not in _OURS or (is_foreign and k in names)}
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and family.text and not is_foreign:
        passed["attention_mask"] = mask.long()  # some stock models do arithmetic on it
    if "use_cache" in names and not family.vouches:  # a decoder's architecture would keep its keys
        passed["use_cache"] = False
    if family.read_masks is not None:
        family.read_masks(encoder, inputs)
    implementation = stock_implementation(getattr(encoder, "config", None))
    # With flash attention, transformers splits by `position_ids` in every family.
    splits = family.splits or state.settings.splits or "flash" in implementation
    call = EncoderCall(state, inputs, splits and not is_foreign, is_foreign)
    call.config = getattr(encoder, "config", None)
    call.may_wait = implementation not in ("", "eager")
    call.wants_weights = input_checks.wants_weights(encoder, inputs)

    tokens = tokens_of(inputs)
    if family.text and tokens is not None:  # without, the stock model says what is missing
        input_checks.check_batched(tokens)
        layout = call.read_layout(tokens)
        call.length = tokens.shape[1]
        packing.check(encoder, inputs, layout.masks, state, call.length)
        passed, layout = placing.apply(encoder, call, passed, tokens, layout, names)
        call.known_layout = layout
        # Those come from within the layers, and must have the padded shape.
        looks_within = call.wants_weights or input_checks.wants_router_logits(encoder, inputs)
        if state.settings.unpad and not looks_within:
            call.unpadded = unpadding.plan(layout.masks)
        if state.settings.balance:
            call.log_ratios = balance.log_ratios((call.unpadded or layout).masks, state.settings)
    return call, passed


def run(encoder: nn.Module, call: EncoderCall, passed: Inputs, stock: Stock) -> object:
    family = call.state.family
    own = None if call.is_foreign or (family.text and tokens_of(passed) is None) else family.run
    result = CALLS.run(call, lambda: own(encoder, passed, stock) if own else stock.run(passed))
    if not call.reached_attention() and not call.is_foreign and _always_attends(encoder):
        raise changed("transformers", "This patched model ran without calling lfattn's attention")
    return result if call.copies is None else copies.shortened(result, call.copies)


def _always_attends(encoder: nn.Module) -> bool:
    """Not if it has lost its layers, drops them at random, or runs other code in their place."""
    modules = list(encoder.modules())
    drops = [x for module in modules for name, x in vars(module).items() if "layerdrop" in name]
    drops.append(getattr(getattr(encoder, "config", None), "layerdrop", 0))
    is_replaced = any("forward" in vars(x) and not subclass.device_hooks(x) for x in modules)
    return any(map(layers_of, modules)) and not (is_replaced or (encoder.training and any(drops)))


def tokens_of(inputs: Inputs) -> Tensor | None:
    ids: Tensor | None = inputs.get("input_ids")
    return inputs.get("inputs_embeds") if ids is None else ids


def take_from_head(inputs: Inputs) -> None:
    head = _HEAD_CALLS.read()
    if isinstance(head, _HeadCall):
        missing = {name: x for name, x in head.keywords.items() if inputs.get(name) is None}
        inputs.update(missing)
        head.runs, head.deliveries = head.runs + 1, head.deliveries + len(missing)
