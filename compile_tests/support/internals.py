"""All that the tests know of `lfattn.hf`'s insides. Everything else goes by public names."""

import contextlib
import functools
from unittest import mock

from lfattn.hf import torch_encoder
from lfattn.hf.attention import interface
from lfattn.hf.families import relative_bias
from lfattn.hf.families.table import FAMILIES, REFUSED
from lfattn.hf.patching.examples import candidates
from lfattn.hf.patching.target import DecoderError, Target
from lfattn.hf.sharding import objection
from lfattn.hf.surgery import subclass
from lfattn.hf.tokens import call

__all__ = ["FAMILIES", "REFUSED", "DecoderError", "Target", "candidates", "objection"]


def encoder_of(model):
    """The part that `patch` changes, in a model of any family."""
    return Target(model).encoder


def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(subclass, "_subclass", subclass._subclass.__wrapped__)
    monkeypatch.setattr(call, "_traced", set())
    relative_bias._kept_buckets.cache_clear()


def without_torchs_switch():
    """As if torch had renamed what keeps its encoder layer from skipping attention."""
    return mock.patch.object(torch_encoder, "_LAYER_SWITCH", "renamed")


@contextlib.contextmanager
def any_length():
    """The exact backend takes the op for short inputs too."""
    interface.register(functools.partial(interface.make_mask, short=0), interface.attend)
    try:
        yield
    finally:
        interface.register(interface.make_mask, interface.attend)
