"""What a model does around its `forward` when each rank runs it on a slice of the sequence.

A rank's gradients are its own terms only. Each step between ranks keeps to one rule: the mean of
the ranks' gradients is the gradient of the mean of their losses.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from lfattn.core.call import QKV, Call, ContentBias
from lfattn.core.layout import head_strides
from lfattn.core.nested import each
from lfattn.hf import pickling
from lfattn.hf.forward import heads
from lfattn.hf.forward.encoder import prepare, run
from lfattn.hf.state.patched import SHARDING
from lfattn.hf.surgery.subclass import Inputs, Stock, forwards_of, names_used
from lfattn.hf.tokens import input_checks, placing, positions
from lfattn.hf.tracing import can_read
from lfattn.ops.functional import compute
from lfattn.ops.sharding import agreement, report_failure

_IGNORED = -100  # transformers' label for a token with no loss
_TABLE_SIZES = {"input_ids": "vocab_size", "token_type_ids": "type_vocab_size"}


class Sharding(NamedTuple):
    mesh: DeviceMesh
    gathers: bool  # the encoder's output goes to code that may read any token

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore, ("sharding", self._asdict())


class _Slice(NamedTuple):
    """This rank's `size` tokens from `start`, of `length` in all."""

    mesh: DeviceMesh
    start: int
    size: int
    length: int

    @staticmethod
    def of(mesh: DeviceMesh, length: int) -> "_Slice":
        most = -(-length // mesh.size())  # as `Shard` cuts, whose method torch 2.11 can't compile
        start = min(most * mesh.get_local_rank(), length)
        return _Slice(mesh, start, min(most, length - start), length)

    def cut(self, x: Tensor) -> Tensor:
        """Stock layers can't run on no tokens, so a rank with none runs on the last, in vain."""
        return x.narrow(1, min(self.start, self.length - 1), max(self.size, 1)).contiguous()

    def joined(self, x: Tensor) -> DTensor:
        """This rank's (B, H, n, D), as part of the whole."""
        shape = torch.Size((*x.shape[:2], self.length, x.shape[3]))
        own, stride = x[:, :, : self.size], head_strides(x, shape)
        return DTensor.from_local(own, self.mesh, [Shard(2)], shape=shape, stride=stride)

    def gathered(self, x: Tensor) -> Tensor:
        """(B, n, E) to (B, N, E)"""
        whole: Tensor = self.joined(x[:, None]).full_tensor(grad_placements=[Partial()])
        return whole[:, 0]


def around_encoder(encoder: nn.Module, inputs: Inputs, stock: Stock) -> object:
    mesh, gathers = getattr(encoder, SHARDING)
    with _agreed(encoder, inputs):
        heads.hand_to_encoder(inputs)
        placing.check_length(encoder, inputs, stock.signature.names)
        call, passed = prepare(encoder, inputs, stock)
        tokens = _checked_tokens(encoder, inputs)
    own = _Slice.of(mesh, tokens.shape[1])
    if "position_ids" in stock.signature.names and passed.get("position_ids") is None:
        passed["position_ids"] = positions.as_stock(inputs, tokens, call.state)
    for name, x in list(passed.items()):
        if isinstance(x, Tensor) and x.dim() > 1 and x.shape[1] == own.length:
            passed[name] = own.cut(x)
    call.across_ranks = functools.partial(_attend, own)

    def finished(x: Tensor) -> Tensor:
        if x.dim() == 2:  # pooled from the first token, which the first rank has
            return _Slice.of(mesh, mesh.size()).gathered(x[:, None])[:, 0]
        return own.gathered(x) if gathers else x[:, : own.size]

    try:
        result = run(encoder, call, passed, stock)
    except Exception as error:
        if not torch.compiler.is_compiling():
            report_failure(error, mesh, encoder.parameters())
        raise
    return each(finished, result)


def around_head(head: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """A head may refuse its input before the encoder is reached, and must do so on all ranks."""
    with _agreed(head, inputs):
        pass
    return heads.around_head(head, inputs, stock)


def around_token_head(head: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """The stock loss would be a mean over this rank's labels, of which there may be none."""
    mesh, labels = getattr(head, SHARDING).mesh, inputs.get("labels")
    with _agreed(head, inputs):
        if labels is not None and (tokens := input_checks.tokens_of(inputs)) is not None:
            labels = input_checks.per_token("labels", labels, tokens)
    result: Any = heads.around_head(head, inputs | {"labels": None}, stock)
    if labels is None:
        return result
    logits, own = result[0], _Slice.of(mesh, labels.shape[1])
    _check_range("labels", labels.where(labels != _IGNORED, 0), logits.shape[2])
    mine = labels.narrow(1, own.start, own.size).flatten().to(logits.device)
    wide = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    count = inputs.get("num_items_in_batch")
    if count is None or "loss_function" not in names_used(forwards_of(head)[-1]):
        count = (labels != _IGNORED).sum().clamp(min=1)
    term = nn.functional.cross_entropy(wide, mine, reduction="sum") / count
    whole = DTensor.from_local(term.detach(), mesh, [Partial()]).full_tensor()
    loss = whole + mesh.size() * (term - term.detach())
    return (loss, *result) if isinstance(result, tuple) else type(result)(loss=loss, **result)


def _attend(own: _Slice, call: Call) -> tuple[Tensor, Tensor]:
    def joined(*parts: Tensor) -> list[DTensor]:
        return [own.joined(x) for x in parts]

    bias, content, special = call.bias, call.content, call.global_qkv
    if bias is not None:
        # Its gradient comes back summed over the ranks, where each should keep its own share.
        shared = bias.detach() + (bias - bias.detach()) / own.mesh.size()
        bias = DTensor.from_local(shared, own.mesh, [Replicate()], run_check=False)
    found: Any = compute(
        call._replace(
            qkv=QKV(*joined(*call.qkv)),
            global_qkv=special and QKV(*joined(*special)),
            bias=bias,
            content=content and ContentBias._make((*joined(*content.sides), content.buckets)),
        )
    )
    out, lse = (x.to_local() for x in found)
    if own.size == 0:
        return nn.functional.pad(out, (0, 0, 0, 1)), nn.functional.pad(lse, (0, 1))
    return out, lse


@contextlib.contextmanager
def _agreed(module: nn.Module, inputs: Inputs) -> Iterator[None]:
    """Raises on all ranks if their inputs differ, or if the block raises on one."""
    if torch.compiler.is_compiling():
        yield
        return
    with agreement(getattr(module, SHARDING).mesh, module.parameters()) as facts:
        for name, x in inputs.items():
            if isinstance(x, Tensor):
                facts[name] = _bits(x) if x.is_floating_point() else x
            elif isinstance(x, bool):
                facts[name] = x
        yield


def _bits(x: Tensor) -> Tensor:
    """Of vectors, only the first entries, since the whole of `inputs_embeds` is large."""
    return (x[..., 0] if x.dim() > 2 else x).detach().float().contiguous().view(torch.int32)


def _checked_tokens(encoder: nn.Module, inputs: Inputs) -> Tensor:
    tokens, config = input_checks.tokens_of(inputs), encoder.config
    if tokens is None or tokens.shape[1] == 0:
        raise ValueError("A sharded model needs input_ids or inputs_embeds, of one token or more.")
    if input_checks.looks_within(encoder, inputs):
        raise ValueError(
            "A model with a sharded sequence gives no attentions or router logits. Leave "
            "output_attentions and output_router_logits off."
        )
    # Here, since under FSDP2 the other ranks could be waiting for weights when one fails.
    for name, setting in _TABLE_SIZES.items():
        if inputs.get(name) is not None and (size := getattr(config, setting, 0)):
            _check_range(name, inputs[name], size)
    return tokens


def _check_range(name: str, ids: Tensor, size: int) -> None:
    if can_read(ids) and len(outside := ids[(ids < 0) | (ids >= size)]) > 0:
        raise ValueError(f"{name} holds {int(outside[0])}, but this model takes 0 to {size - 1}.")
