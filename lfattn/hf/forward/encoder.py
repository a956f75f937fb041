"""What a patched encoder does around its stock `forward`: check the input, and lay it out."""

import torch
from torch import Tensor, nn

from lfattn.core import torch_private
from lfattn.core.dependencies import changed
from lfattn.hf.attention import balance
from lfattn.hf.forward import heads, pooling
from lfattn.hf.state.patched import STATE, State, layers_of
from lfattn.hf.surgery import offload
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens import batches, copies, input_checks, packing, placing, unpadding
from lfattn.hf.tokens.call import CALLS, KEYWORD, EncoderCall, was_traced
from lfattn.hf.transformers_private import stock_implementation


def around_encoder(encoder: nn.Module, inputs: Inputs, stock: Stock) -> object:
    heads.hand_to_encoder(inputs)
    placing.check_length(encoder, inputs, stock.signature.names)
    groups = batches.groups(encoder, inputs, stock)
    parts = (batches.taken(inputs, x) for x in groups) if groups else [inputs]
    results = [run(encoder, *prepare(encoder, x, stock), stock) for x in parts]
    return batches.joined(results, groups, inputs["attention_mask"]) if groups else results[0]


def prepare(encoder: nn.Module, inputs: Inputs, stock: Stock) -> tuple[EncoderCall, Inputs]:
    """Checks the input. Returns the call, and the arguments for the stock `forward`."""
    input_checks.refuse_old_exporter()
    input_checks.check_adapters(encoder)
    state: State = getattr(encoder, STATE)
    family, (names, takes_any, is_foreign) = state.family, stock.signature
    input_checks.refuse_options(inputs, family.causal)
    passed = {k: x for k, x in inputs.items() if k not in heads.OURS or (is_foreign and k in names)}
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

    tokens = input_checks.tokens_of(inputs)
    if family.text and tokens is not None:  # without, the stock model says what is missing
        input_checks.check_batched(tokens)
        layout = call.read_layout(tokens)
        call.length = tokens.shape[1]
        packing.check(encoder, inputs, layout.masks, state, call.length)
        passed, layout = placing.apply(encoder, call, passed, tokens, layout, names)
        call.known_layout = layout
        if state.settings.unpad and not input_checks.looks_within(encoder, inputs):
            call.unpadded = unpadding.plan(layout.masks)
        if state.settings.balance:
            call.log_ratios = balance.log_ratios((call.unpadded or layout).masks, state.settings)
    if takes_any and not is_foreign:
        passed[KEYWORD] = call
    return call, passed


def run(encoder: nn.Module, call: EncoderCall, passed: Inputs, stock: Stock) -> object:
    family = call.state.family
    lacks_input = family.text and input_checks.tokens_of(passed) is None  # which stock reports
    own = None if call.is_foreign or lacks_input else family.run
    result = CALLS.run(
        call, lambda: own(encoder, passed, stock) if own else stock.run(passed), passed
    )
    if not (_reached_attention(encoder, call) or call.is_foreign) and _always_attends(encoder):
        raise changed("transformers", "This patched model ran without calling lfattn's attention")
    if call.state.settings.pooling == "mean":
        result = pooling.with_mean_first(encoder, result, call)
    return result if call.copies is None else copies.shortened(result, call.copies)


def _reached_attention(encoder: nn.Module, call: EncoderCall) -> bool:
    """Compiled code leaves no mark on a call, so for that it is enough that it ever did."""
    if call.unseen_readers < call.state.depth:
        return True
    is_compiled = torch.compiler.is_compiling() or torch_private.is_dynamo_watching()
    if not is_compiled and not any(map(torch_private.is_compiled, encoder.modules())):
        return False
    return bool(was_traced(call.state.row))


def _always_attends(encoder: nn.Module) -> bool:
    """Not if it has lost its layers, drops them at random, or runs other code in their place."""
    modules = list(encoder.modules())
    drops = [x for module in modules for name, x in vars(module).items() if "layerdrop" in name]
    drops.append(getattr(getattr(encoder, "config", None), "layerdrop", 0))
    is_replaced = any("forward" in vars(x) and not offload.device_hooks(x) for x in modules)
    return any(map(layers_of, modules)) and not (is_replaced or (encoder.training and any(drops)))
