"""What a call on DTensors must meet: on each rank, and between the ranks of a sharded sequence."""

import json
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lfattn.core.checks import check_call
from lfattn.core.schema import Arguments
from lfattn.ops.sharding.collectives import group_names
from lfattn.ops.sharding.ops import agree_op
from lfattn.ops.sharding.placement import sequence_dim


def check_distributed(arguments: Arguments) -> None:
    tensors = {name: x for name, x in arguments._asdict().items() if isinstance(x, Tensor)}
    for name, x in tensors.items():
        if not isinstance(x, DTensor) and (x.is_floating_point() or name == "query"):
            raise TypeError(
                f"{name} is a plain tensor, but other arguments are DTensors. "
                "Wrap it with DTensor.from_local or distribute_tensor."
            )
    check_call(arguments.call())
    query: Any = arguments.query
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != query.device_mesh:
                raise ValueError(
                    f"The query is on {query.device_mesh} but another argument is on "
                    f"{x.device_mesh}. Distribute all over one mesh."
                )
            if sequence_dim(query) is not None:
                _check_cut(name, x)


def _check_cut(name: str, x: DTensor) -> None:
    """`from_local` takes any local shape, and ranks work out each other's from the whole one."""
    mesh, expected = x.device_mesh, list(x.shape)
    for dim, placement in enumerate(x.placements):
        if type(placement) is Shard:
            expected[placement.dim], _ = Shard.local_shard_size_and_offset(
                expected[placement.dim], mesh.size(dim), mesh.get_local_rank(dim)
            )
        elif not (placement.is_replicate() or placement.is_partial()):
            return
    detached: Any = x.detach()  # a DTensor, which torch types as a Tensor
    if (given := list(detached.to_local().shape)) != expected:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, so this rank's part must have {tuple(expected)}, "
            f"got {tuple(given)}. Cut it as torch.chunk does, and give from_local the whole shape."
        )


def check_ranks_agree(arguments: Arguments) -> Tensor:
    """On options, shapes and placements, and on the masks and buckets that each holds whole."""
    facts, sizes, whole = {}, [], {}
    for name, x in arguments._asdict().items():
        if name in ("first_example", "first_head", "first_token"):
            facts[name] = "%d"
            sizes.append(x)
        elif not isinstance(x, Tensor):
            facts[name] = repr(list(x) if name == "dilation" else x)
        elif name != "seed":
            facts[name] = f"{x.dtype} of shape ({', '.join(['%d'] * x.dim())})"
            sizes += x.shape
            if not isinstance(x, DTensor):
                whole[name] = x
                continue
            facts[name] += f", placed {list(x.placements)}"
            if not x.is_floating_point() and all(p.is_replicate() for p in x.placements):
                whole[name] = x.to_local()
    query: Any = arguments.query
    mine, groups = query.detach().to_local(), group_names(query.device_mesh)
    receipt: Tensor = agree_op(mine, groups, json.dumps(facts), sizes, [*whole], [*whole.values()])
    return receipt
