"""Tries a patch that no row vouches for, on a copy of the model that shares its weights."""

import contextlib
import copy
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from lfattn.core.errors import UnsupportedModelError
from lfattn.core.nested import each, tensors_in
from lfattn.hf.attention.projections import SUFFIX, has_global
from lfattn.hf.patching import examples, precision
from lfattn.hf.patching.plan import PatchPlan, strip
from lfattn.hf.patching.target import Target
from lfattn.hf.state.settings import Settings
from lfattn.hf.surgery import offload
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens.input_checks import OtherAttentionError
from lfattn.hf.transformers_private import set_implementation
from lfattn.ops.op import forward_op

_KNOWN = ("transformers.", "torch.")
_COPY, _UNPADDED = "a patched copy", "with unpad=True, a patched copy"
_WIDE, _NARROW = 2**30, 4
_LEARNED_TOKENS = re.compile(r"((?<!mask_)tokens?|class_embedding)$")
_Outcome = tuple[examples.Example, Tensor]


class Findings(NamedTuple):
    class_tokens: tuple[int, int] = (0, 0)
    trained_length: int | None = None
    is_only_length: bool = False
    splits: bool = False


def verify(target: Target, example: Inputs | None) -> Findings:
    """Under a window wider than the input, the model must give what it gave before."""
    target.check_unwrapped()
    if not target.is_vouched_for and not target.family.text:
        found = _verify_sequence(target, example)
        with contextlib.suppress(UnsupportedModelError):  # made-up input shows the trained size
            found = _verify_sequence(target, None) if example else found
        return found
    if not target.is_vouched_for or (target.family.text and target.signature.is_foreign):
        _verify_text(target, example, False, _COPY)
    splits = not (target.family.vouches or target.signature.is_foreign) and _splits(target)
    return Findings((1 if target.family.text else _learned_tokens(target), 0), splits=splits)


def verify_options(target: Target, settings: Settings, example: Inputs | None) -> None:
    if settings.global_projections and not has_global(target.attention[0]):
        _verify_text(target, example, True, f"with global_projections=True, {_COPY}")
    layers = target.layer_modules() if settings.unpad else []
    parts = (type(part) for layer in layers for part in layer.modules())
    is_known = target.is_vouched_for and all(x.__module__.startswith(_KNOWN) for x in parts)
    if layers and not is_known:
        _verify_unpadded(target, settings, example)


def _verify_unpadded(target: Target, settings: Settings, example: Inputs | None) -> None:
    """A layer may mix tokens outside attention, or take arguments that go by token."""
    twin, runs = _twin(target), []
    inputs = each(torch.clone, _stock_run(target, twin, example)[0].inputs)
    with _refusing(target, _UNPADDED):
        inputs["attention_mask"][-1, :2] = 0
        for unpad in (False, True):
            PatchPlan(Target(twin), dataclasses.replace(settings, unpad=unpad)).apply()
            runs.append(_run(twin, inputs))
    _compare(target, runs[1], runs[0], _UNPADDED)


def _verify_text(target: Target, example: Inputs | None, projections: bool, subject: str) -> None:
    twin, keeps_own = _twin(target), any(target.own_windows())
    window = None if keeps_own and target.family.vouches else _WIDE
    wide = Settings(window, stock_length=target.stock_length, every_layer=projections)
    if keeps_own and not target.family.vouches:
        subject = f"with its sliding_window, {subject}"
        _narrow_windows(Target(twin))
    try:
        (inputs, *_), expected = _stock_run(target, twin, example)
    except UnsupportedModelError:
        if target.is_vouched_for and not projections and example is None:
            return  # a `forward` of the user's own may need inputs that we can't make up
        raise
    with _refusing(target, subject):
        if projections:
            PatchPlan(Target(twin), wide).apply()
            inputs = inputs | {"global_attention_mask": inputs["input_ids"] % 2}
            expected = _run(twin, inputs)
        PatchPlan(Target(twin), dataclasses.replace(wide, global_projections=projections)).apply()
        found = _run(twin, inputs)
        _spoil(Target(twin), wide, projections)
        altered = _run(twin, inputs)
    _compare(target, found, expected, subject)
    if torch.equal(altered, found):
        raise target.refusal(f"{subject} does not use what was patched")


def _splits(target: Target) -> bool:
    """Whether stock keeps documents apart where `position_ids` start again."""
    ids = next(examples.candidates(target)).inputs["input_ids"][:, :8]
    ids[1, :4] = ids[0, :4]
    places = torch.arange(8, device=ids.device).expand(2, 8) % 4 + target.tables.first
    uncached = {"use_cache": False} if "use_cache" in target.signature.names else {}
    with contextlib.suppress(Exception):  # as for a model that takes none
        out = _run(_twin(target), {"input_ids": ids, "position_ids": places} | uncached)
        return torch.allclose(out[0, :4], out[1, :4])
    return False


def _verify_sequence(target: Target, given: Inputs | None) -> Findings:
    """Of speech, images and the like. Its attention must run once a layer, along one sequence."""
    twin = _twin(target)
    example, expected = _stock_run(target, twin, given)
    with _refusing(target, _COPY):
        PatchPlan(Target(twin), Settings(_WIDE, global_tokens="none")).apply()
        with _Witness() as whole:
            found = _run(twin, example.inputs)
        if len(set(whole.lengths)) > 1:
            raise OtherAttentionError("its layers attend along sequences of different lengths")
        if len(whole.lengths) != len(target.attention):
            raise OtherAttentionError("it doesn't run each attention module exactly once")
        with contextlib.suppress(StopIteration), _Witness(stops=True) as other:
            _run(twin, examples.varied(example.inputs))
    _compare(target, found, expected, _COPY)
    # The input has no part in class and register tokens, but none in padding either.
    is_read = ~torch.isclose(whole.values, other.values).all((0, 1, 3))
    most = _learned_tokens(target)
    leading = min(int(is_read.int().argmax()), most)
    trailing = min(int(is_read.flip(0).int().argmax()), most - leading)
    length = whole.lengths[0] if example.is_trained_size else None
    return Findings((leading, trailing), length, example.is_only_size)


def _learned_tokens(target: Target) -> int:
    weights = target.encoder.named_parameters()
    return sum(x.shape[:-1].numel() for name, x in weights if _LEARNED_TOKENS.search(name))


def _stock_run(target: Target, twin: PreTrainedModel, given: Inputs | None) -> _Outcome:
    if given is not None:
        with _refusing(target, "with example=, the stock model"):
            return examples.Example(given), _run(twin, given)
    failure = None
    for example in examples.candidates(target):
        try:
            return example, _run(twin, example.inputs)
        except Exception as error:
            failure = error
    if all(x.is_meta for x in twin.parameters()) and not offload.hooks_in(twin):
        raise target.refusal("it has no weights yet for a trial run. Load them first") from failure
    fix = "Pass example= with the keyword inputs of one short call"
    raise target.refusal(f"its input can't be made up for a trial run. {fix}") from failure


class _Witness(TorchFunctionMode):
    """Notes the length in each call of the op, and the first one's values."""

    def __init__(self, stops: bool = False) -> None:
        super().__init__()
        self.stops, self.lengths, self.values = stops, list[int](), torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is forward_op:
            self.values = self.values if self.lengths else args[2]
            self.lengths.append(args[0].shape[2])
            if self.stops:
                raise StopIteration
            if args[0].shape[2] != args[1].shape[2]:
                raise OtherAttentionError("some of its queries attend to another sequence")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _refusing(target: Target, subject: str) -> Iterator[None]:
    try:
        yield
    except OtherAttentionError as error:
        raise target.refusal(error.args[0]) from None
    except Exception as error:
        reason = f"{subject} failed on a short input ({type(error).__name__}: {error})"
        raise target.refusal(reason) from error


def _compare(target: Target, found: Tensor, expected: Tensor, subject: str) -> None:
    error = float((found - expected).norm() / expected.norm())
    if not error <= max(1e-4, 8 * torch.finfo(precision.dtype_of_trial(target.model)).eps):
        reason = f"{subject} differs from the stock model by {error:.1g}"
        if precision.is_quantised(target.model):
            reason += ". Its quantisation may be the cause, so patch it before you quantise it"
        raise target.refusal(reason)


def _twin(target: Target) -> PreTrainedModel:
    """With stock attention."""
    model = target.model
    shared = {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}
    twin = copy.deepcopy(model, offload.hooks_in(model) | shared)
    config = strip(Target(twin.eval()))
    if target.family.text and not target.is_vouched_for and not target.has_foreign_attention:
        set_implementation(config, "eager")  # the others may drop a cap, or a window's last key
    return twin


def _narrow_windows(twin: Target) -> None:
    """So that a short input shows where they end."""
    excess = min(min(x) for x in twin.own_windows() if x) - _NARROW
    holders = [x for module in twin.attention for x in (module, module.config)] + [twin.config]
    for settings in {id(vars(x)): vars(x) for x in holders}.values():
        if settings.get("sliding_window"):
            settings["sliding_window"] -= excess


def _spoil(twin: Target, wide: Settings, projections: bool) -> None:
    """A change that must show, if the patched parts are used at all."""
    if not projections:
        narrow = dataclasses.replace(wide, window=0, global_tokens="none", every_layer=True)
        PatchPlan(twin, narrow).apply()
        return
    for module in twin.attention:
        for name, child in module.named_children():
            if name.endswith(SUFFIX):
                child.register_forward_hook(lambda module, inputs, out: -out)


@torch.no_grad()
def _run(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """A text's outputs at padding may differ, so a pooled one is taken for the first row alone."""
    target = Target(model)
    part = target.encoder if target.family.text or target.signature.names[0] in inputs else model
    gpus = [x.device for x in tensors_in(inputs) if x.is_cuda][:1]
    # Every run draws the same numbers, and leaves the caller's generator as it was.
    with (
        torch.random.fork_rng(gpus),
        torch.autocast("cuda" if gpus else "cpu", enabled=False),
        precision.exact(model, inputs) as copied,
    ):
        out = next(tensors_in(part(**copied))).float()
    if not target.family.text or inputs.get("attention_mask") is None:
        return out
    real = inputs["attention_mask"] == 1
    return out[real.to(out.device)] if out.shape[:2] == real.shape else out[0]
