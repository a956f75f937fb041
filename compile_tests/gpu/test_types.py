"""Does each type that `patch` serves give on a GPU what it gives on the CPU?"""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING

import lfattn
from compile_tests.models import sweep_media
from compile_tests.models.verdicts import MEDIA, TEXT, read_table
from compile_tests.support.backends import DEVICE
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import builder, tiny, tokens
from lfattn.core.nested import each, tensors_in


def served(fields):
    """Those that the installed transformers has a class for."""
    types = sorted(x for x, *_ in read_table(fields) if x in CONFIG_MAPPING and builder(x))
    return types if DEVICE == "cuda" else types[:2]


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def outcome(encoder, inputs, device):
    """The first example's output, since it has no padding, and the weights' gradients."""
    result = encoder(**each(lambda x: x.clone().to(device), inputs))
    out = next(tensors_in(result))[0]
    weights = [x for x in encoder.parameters() if x.requires_grad]
    grads = torch.autograd.grad(out.sin().sum(), weights, allow_unused=True, materialize_grads=True)
    return out.cpu(), torch.cat([x.flatten() for x in grads]).cpu()


def assert_alike(stock, part, inputs, **options):
    """Whether it is patched on the GPU, or moved there afterwards."""
    on_cpu = lfattn.patch(copy.deepcopy(stock), **options)
    with lfattn.use_backend("dense"):
        expected = outcome(part(on_cpu), inputs, "cpu")
    options = each(lambda x: x.to(DEVICE), options)
    for model in (lfattn.patch(stock.to(DEVICE), **options), on_cpu.to(DEVICE)):
        for x, truth in zip(outcome(part(model), inputs, DEVICE), expected, strict=True):
            assert (x - truth).norm() < 1e-3 * truth.norm()


@pytest.mark.parametrize("options", [{}, {"window": 8}], ids=["bare", "window"])
@pytest.mark.parametrize("model_type", served(TEXT))
def test_text(model_type, options):
    stock = tiny(model_type)
    limit = lfattn.describe(lfattn.patch(copy.deepcopy(stock), **options)).max_length
    inputs = tokens(min(limit, 150) if isinstance(limit, int) else 150)
    assert_alike(stock, encoder_of, inputs, **options)


@pytest.mark.parametrize("model_type", served(MEDIA))
def test_speech_and_images(model_type):
    stock = tiny(model_type)
    inputs = sweep_media.inputs_for(model_type, stock)
    example = {"example": inputs} if model_type in sweep_media.EXAMPLES else {}
    if model_type == "vit_mae":  # each device would hide other patches
        inputs["noise"] = torch.rand(2, 36)
    assert_alike(stock, sweep_media.reader, inputs, window=4, **example)
