"""One examination for every type that reads speech, images, video or series."""

import copy
import inspect
import math
import tempfile

import numpy
import pytest
import torch
from torch.overrides import TorchFunctionMode

import lfattn
from compile_tests.models.sweep import NoSquares, compile_whole, distance
from compile_tests.support.internals import Target, candidates
from compile_tests.support.models import tiny

# These give padded frames no attention, or none that stock's other code reads.
SKIP_PADDING = ("wav2vec2", "sew-d", "wavlm", "parakeet_encoder")
# For `example=`.
EXAMPLES = {
    "siglip2_vision_model": lambda: {
        "pixel_values": torch.randn(2, 37, 48),
        "pixel_attention_mask": (torch.arange(37) < torch.tensor([[36], [35]])).long(),
        "spatial_shapes": torch.tensor([[6, 6], [5, 7]]),
    },
    "qwen3_vl_vision": lambda: {
        "hidden_states": torch.randn(36, 96),
        "grid_thw": torch.tensor([[1, 6, 6]]),
    },
}


class Finite(TorchFunctionMode):
    """Older releases mask Parakeet's padded queries with -inf, which gives eager attention NaNs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "masked_fill_" and args[2] == -math.inf:
            args = (*args[:2], torch.finfo(args[0].dtype).min)
        return function(*args, **kwargs or {})


class Windowed(Finite):
    """Adds a dense mask to each square of a stock model's scores. Notes their batch and length."""

    def __init__(self, reach, global_places=(), heads=1):
        super().__init__()
        self.reach, self.places, self.heads, self.shape = reach, list(global_places), heads, None

    def mask(self, scores):
        length = scores.shape[-1]
        self.shape = (len(scores) // (1 if scores.dim() == 4 else self.heads), length)
        seen = (torch.arange(length)[:, None] - torch.arange(length)).abs() <= self.reach
        seen[self.places] = seen[:, self.places] = True
        return torch.where(seen, 0.0, -1e9)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ == "multi_head_attention_forward" and args[0] is args[1]:  # WavLM's
            kwargs["attn_mask"] = kwargs["attn_mask"] + self.mask(kwargs["attn_mask"])
        if function.__name__ == "softmax" and args[0].shape[-1] == args[0].shape[-2]:
            scores = args[0] + self.mask(args[0])
            sees_keys = scores.amax(-1, keepdim=True) > -1e8  # or gets zeros, as in SDPA
            return function(scores, *args[1:], **kwargs) * sees_keys
        return super().__torch_function__(function, types, args, kwargs)


def reader(model):
    """The model, or its encoder if it has a decoder too."""
    target = Target(model)
    takes_input = target.signature.names[0] != "hidden_states" or target.encoder is model
    return target.encoder if takes_input else model


def inputs_for(model_type, stock):
    """Two examples. The second is padded if the model takes a mask."""
    if model_type in EXAMPLES:
        return EXAMPLES[model_type]()
    target, part = Target(stock), reader(stock)
    name = next(iter(inspect.signature(part.forward).parameters))
    if target.type == "whisper":
        return {name: torch.randn(2, 80, 80)}
    if target.family.vouches and name != "pixel_values":
        shape = {
            "wav2vec2-bert": (2, 37, 160),
            "input_features": (2, 300, target.config.to_dict().get("num_mel_bins")),
        }
        values = torch.randn(shape.get(target.type) or shape.get(name) or (2, 24_000))
        length = values.shape[1]
        real = torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])
        return {name: values, "attention_mask": real.long()}
    for inputs, is_trained_size, _ in candidates(target):
        if is_trained_size:
            inputs = {name: torch.randn(2, *inputs[name].shape[1:])}
        elif name == "input_values":  # long enough for a window to show
            inputs = {k: x.repeat_interleave(3, -1) for k, x in inputs.items()}
            inputs[name] = torch.randn_like(inputs[name])
        try:
            part(**copy.deepcopy(inputs))
            return inputs
        except (RuntimeError, ValueError, AssertionError):
            continue
    raise AssertionError("no input fits")


def outcome(model, inputs):
    """The output, and the gradients of all weights."""
    part, target = reader(model), Target(model)
    torch.manual_seed(0)
    numpy.random.seed(0)  # for the masking of frames in training
    result = part(**copy.deepcopy(inputs))
    out = result[0] if torch.is_tensor(result[0]) else result[0][-1]  # a backbone gives several
    if target.encoder.config.model_type in SKIP_PADDING:
        out = torch.cat([out[0], out[1, : out.shape[1] // 2]])
    pooled = getattr(result, "pooler_output", None)
    out = torch.cat([x.flatten() for x in (out, pooled) if x is not None])
    weights = [x for x in part.parameters() if x.requires_grad]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    grads = torch.autograd.grad(out, weights, upstream, allow_unused=True, materialize_grads=True)
    return out.detach(), torch.cat([x.flatten() for x in grads])


def examine(model_type, **changes):
    """Raises if the type is served wrongly. Returns its row of the table."""
    stock = tiny(model_type, implementation="eager", **changes)
    inputs, target = inputs_for(model_type, stock), Target(stock)
    example = {"example": inputs} if model_type in EXAMPLES else {}
    with Finite():
        expected = outcome(stock, inputs)

    def patched(**options):
        return lfattn.patch(copy.deepcopy(stock), **options, **example)

    bare = patched()
    assert distance(outcome(bare, inputs), expected) < 1e-4

    # Under a narrow window, with its own global tokens.
    is_text_like = target.family.rule == "ends"
    model = patched(window=4, **{"global_tokens": "first"} if is_text_like else {})
    before, after = (1, 0) if is_text_like else Target(model).settings().class_tokens
    found, dense = outcome(model, inputs), Windowed(2, range(-after, before), target.heads)
    assert distance(found[:1], expected[:1]) > 1e-3, "the comparison can't see attention"
    with dense:
        assert distance(found, outcome(stock, inputs)) < 1e-4
        weights = getattr(
            reader(stock)(**copy.deepcopy(inputs), output_attentions=True), "attentions", None
        )
    if weights and weights[0] is not None and model_type != "vit_mae":
        ours = reader(model)(**copy.deepcopy(inputs), output_attentions=True).attentions
        torch.testing.assert_close([x[0] for x in ours], [x[0] for x in weights], atol=1e-4, rtol=0)

    # With those of the caller.
    is_global = torch.zeros(dense.shape, dtype=torch.bool)
    is_global[:, [3, 7]] = True
    with_globals = inputs | {"global_attention_mask": is_global}
    if target.family.needs_band(target.config):
        with pytest.raises(ValueError, match="can have no global tokens"):
            outcome(model, with_globals)
        class_tokens = "can have none"
    else:
        with Windowed(2, [3, 7], target.heads):
            wanted = outcome(stock, inputs)
        assert distance(outcome(model, with_globals), wanted) < 1e-4
        sides = [f"{x} {side}" for x, side in ((before, "first"), (after, "last")) if x]
        class_tokens = "ends" if is_text_like else ", ".join(sides) or "none"

    with torch.no_grad():
        torch.manual_seed(0)
        with NoSquares(dense.shape[1]):
            eager = reader(model)(**copy.deepcopy(inputs))[0]
        torch.manual_seed(0)
        whole, compiled = compile_whole(reader(model), inputs)
        torch.testing.assert_close(compiled, eager)
        assert whole or not compile_whole(reader(stock), inputs)[0]
    if model.supports_gradient_checkpointing:
        trained = copy.deepcopy(model).train()
        plain = outcome(trained, inputs)
        trained.gradient_checkpointing_enable()
        assert distance(outcome(trained, inputs), plain) < 1e-5
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        again = lfattn.from_pretrained(folder, model_class=type(stock))
    assert lfattn.describe(again) == lfattn.describe(model)
    assert distance(outcome(again, inputs)[:1], found[:1]) < 1e-5
    with Finite():
        assert distance(outcome(lfattn.unpatch(model), inputs), expected) == 0
    kind = f"`{next(iter(inputs))}`" + " with `example=`" * bool(example)
    return [kind, class_tokens, "yes" if whole else "no"]
