"""Checks a patch that no row vouches for, on a copy of the model that shares its weights."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lfattn.core.nested import tensors_in
from lfattn.hf.patching import offload
from lfattn.hf.patching.plan import Plan, strip
from lfattn.hf.patching.target import Target
from lfattn.hf.runtime.projections import SUFFIX, has_global
from lfattn.hf.runtime.settings import Settings

_LENGTH = 24
_KNOWN = ("transformers.", "torch.")
_UNPADDED = "with unpad=True, a patched copy"


def verify(target: Target, settings: Settings) -> None:
    """Under a window wider than the input, the model must give what it gave before."""
    vouched = target.row is not None and not target.has_foreign_attention
    if not vouched or (target.signature.is_foreign and _takes_ids(target)):
        _verify(target, False, "a patched copy")
    if settings.global_projections and not has_global(target.attention[0]):
        _verify(target, True, "with global_projections=True, a patched copy")
    layers = target.layer_modules() if settings.unpad else []
    parts = (type(part) for layer in layers for part in layer.modules())
    if layers and not (vouched and all(x.__module__.startswith(_KNOWN) for x in parts)):
        _verify_unpadded(target, settings)


@torch.no_grad()
def _verify_unpadded(target: Target, settings: Settings) -> None:
    """A layer may mix tokens outside attention, or take arguments that go by token."""
    twin, runs = _twin(target.model), []
    with _refusing(target, _UNPADDED):
        inputs = _inputs(target)
        inputs["attention_mask"][1, :2] = 0
        for unpad in (False, True):
            Plan(Target(twin), dataclasses.replace(settings, unpad=unpad)).apply()
            runs.append(_run(twin, inputs))
    _compare(target, runs[1], runs[0], _UNPADDED)


@contextlib.contextmanager
def _refusing(target: Target, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"{subject} failed on a short input ({type(error).__name__}: {error})"
        raise target.refusal(reason) from error


def _compare(target: Target, found: Tensor, expected: Tensor, subject: str) -> None:
    error = float((found - expected).norm() / expected.norm())
    if not error <= max(1e-4, 8 * torch.finfo(target.model.dtype).eps):
        raise target.refusal(f"{subject} differs from the stock model by {error:.1g}")


@torch.no_grad()
def _verify(target: Target, projections: bool, subject: str) -> None:
    twin = _twin(target.model)
    window = None if target.family.own_window is not None else 2**30
    wide = Settings(window, stock_length=target.stock_length)
    with _refusing(target, subject):
        strip(Target(twin))
        inputs = _inputs(target)
        if projections:
            Plan(Target(twin), wide).apply()
            inputs["global_attention_mask"] = inputs["input_ids"] % 2
        expected = _run(twin, inputs)
        Plan(Target(twin), dataclasses.replace(wide, global_projections=projections)).apply()
        found = _run(twin, inputs)
        _spoil(Target(twin), wide, projections)
        altered = _run(twin, inputs)
    _compare(target, found, expected, subject)
    if torch.equal(altered, found):
        raise target.refusal(f"{subject} does not use what was patched")


def _twin(model: PreTrainedModel) -> PreTrainedModel:
    shared = {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}
    twin = copy.deepcopy(model, offload.hooks_in(model) | shared)
    twin.eval()
    return twin


def _spoil(twin: Target, wide: Settings, projections: bool) -> None:
    """A change that must show, if the patched parts are used at all."""
    if not projections:
        narrow = dataclasses.replace(wide, window=0, global_tokens="none", every_layer=True)
        Plan(twin, narrow).apply()
    for module in twin.attention if projections else ():
        for name, child in module.named_children():
            if name.endswith(SUFFIX):
                child.register_forward_hook(lambda module, inputs, out: -out)


@torch.no_grad()
def _takes_ids(target: Target) -> bool:
    """A `forward` of the user's own may need inputs that we can't make up."""
    try:
        return _run(_twin(target.model), _inputs(target)).is_floating_point()
    except Exception:
        return False


def _inputs(target: Target) -> dict[str, Tensor]:
    if not target.family.text or target.model.main_input_name != "input_ids":
        raise TypeError("lfattn can only make up input for text models")
    random = torch.Generator().manual_seed(0)
    length = min(_LENGTH, target.stock_length or _LENGTH)
    vocabulary = min(target.config.vocab_size, 1000)
    ids = torch.randint(5, vocabulary, (2, length), generator=random, device="cpu")
    real = torch.ones_like(ids)
    real[1, length // 2 :] = 0
    devices = (x.device for x in target.encoder.parameters() if not x.is_meta)
    device = next(devices, torch.device("cpu"))
    return {"input_ids": ids.to(device), "attention_mask": real.to(device)}


def _run(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    """Outputs at padding may differ, so a pooled output is taken for the unpadded row alone."""
    encoder: nn.Module = Target(model).encoder
    out, real = next(tensors_in(encoder(**inputs))), inputs["attention_mask"] == 1
    return (out[real.to(out.device)] if out.shape[:2] == real.shape else out[0]).float()
