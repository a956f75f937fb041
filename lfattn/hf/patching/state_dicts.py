"""A state dict holds no settings, but the size of its position table tells of them."""

from torch import nn

from lfattn.hf.state.patched import STATE, State
from lfattn.hf.surgery.subclass import Inputs, Stock


def around_loading(encoder: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """Before the encoder takes any weight, says how to patch it so that they fit."""
    state: State = getattr(encoder, STATE)
    held, (name, reserved) = state.settings.table_length, state.table or ("", 0)
    stored = inputs["state_dict"].get(f"{inputs['prefix']}{name}.weight")
    is_table = stored is not None and stored.dim() == 2
    if held and is_table and (length := len(stored) - reserved) > held:
        raise RuntimeError(
            f"These weights have {length} positions, and the model has {held}. First call "
            f"lfattn.patch(model, max_length={length}), with the other options that they were "
            "trained under. For a patch with no pattern before 0.3.0, add "
            "global_tokens='first_text'."
        )
    return stock.run(inputs)
