"""Makes an error on one rank an error on all, since the others would wait for it for ever."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lfattn.core.errors import BackendError, UnsupportedModelError
from lfattn.ops.sharding.collectives import Group, group_names

# Other ranks raise the first of these that fits, so that one `except` serves on all.
_ERRORS = (UnsupportedModelError, BackendError, ValueError, TypeError, IndexError, RuntimeError)
_ODD = 0x5851F42D4C957F2D

Facts = dict[str, object]


class _Report(NamedTuple):
    facts: dict[str, str]
    error: str | None = None
    kind: int = -1  # its place in `_ERRORS`


def agreement(mesh: DeviceMesh, beside: Iterable[Tensor] = ()) -> AbstractContextManager[Facts]:
    """A block that all ranks of `mesh` enter, and that raises on all of them or on none.

    It raises if its body raises on any rank, or if the ranks put different values in the dict that
    it gives. Plain tensors, which must hold integers or bools, are compared by shape and checksum,
    and other values by `repr`. The body must not communicate.

    The messages go through the device of the tensors `beside`, which need not be the current one.
    """
    return agreement_among(group_names(mesh), own_device(mesh, beside))


def own_device(mesh: DeviceMesh, tensors: Iterable[Tensor]) -> torch.device:
    """The first of theirs that is of the mesh's kind, or else the current one."""
    found = (x.device for x in tensors if x.device.type == mesh.device_type)
    return next(found, torch.device(mesh.device_type))


@contextlib.contextmanager
def agreement_among(groups: Sequence[str], device: torch.device) -> Iterator[Facts]:
    facts: Facts = {}
    try:
        yield facts
        mine = _Report({name: _described(x) for name, x in facts.items()})
    except Exception as error:
        announce(error, groups, device)
        raise
    reports = _unless_equal(mine, groups, device)
    for rank, report in reports.items():
        if report.error is not None:
            raise _ERRORS[report.kind](f"On rank {rank}: {report.error}")
    _compare(reports)


def announce(error: Exception, groups: Sequence[str], device: torch.device) -> None:
    """Take this rank's part in the agreement that the others are entering, and make it raise."""
    kind = next((at for at, x in enumerate(_ERRORS) if isinstance(error, x)), -1)
    _unless_equal(_Report({}, str(error) or repr(error), kind), groups, device)


def _unless_equal(mine: _Report, groups: Sequence[str], device: torch.device) -> dict[int, _Report]:
    """Each rank's report, or none if all are the same. Equal ones cost 24 bytes for each rank."""

    def gathered(values: Sequence[int], dtype: torch.dtype) -> list[list[int]]:
        rows = torch.tensor([values], dtype=dtype, device=device)
        for name in groups:
            rows = Group(name).gather(rows).flatten(0, 1)
        return rows.tolist()

    text = json.dumps(mine, sort_keys=True).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
    summaries = gathered([dist.get_rank(), digest, len(text)], torch.int64)
    ranks, digests, lengths = zip(*summaries, strict=True)
    if len(set(digests)) == 1:
        return {}
    texts = gathered(list(text.ljust(max(lengths))), torch.uint8)
    return {
        rank: _Report(*json.loads(bytes(x))) for rank, x in sorted(zip(ranks, texts, strict=True))
    }


def _compare(reports: dict[int, _Report]) -> None:
    for (rank, one), (other_rank, other) in itertools.pairwise(reports.items()):
        shared = one.facts.keys() & other.facts.keys()
        for name in (*sorted(shared), *sorted(one.facts.keys() ^ other.facts.keys())):
            here, there = one.facts.get(name), other.facts.get(name)
            if here != there:
                raise ValueError(
                    f"The ranks disagree on {name}: rank {rank} has {here}, and rank {other_rank} "
                    f"has {there}. Give every rank of the mesh the same."
                )


def _described(x: object) -> str:
    if not isinstance(x, Tensor):
        return x if isinstance(x, str) else repr(x)
    if x.is_floating_point() or x.is_complex():
        raise TypeError(f"Ranks compare tensors of integers or bools only, got {x.dtype}.")
    # Summed where the tensor lies: a mask of a million tokens is not copied to the host.
    mixed = torch.arange(1, x.numel() + 1, device=x.device).mul_(_ODD).add_(x.flatten())
    for _ in range(2):
        mixed.bitwise_xor_(mixed >> 29).mul_(_ODD)
    return f"a tensor of shape {tuple(x.shape)} with checksum {int(mixed.sum()) % 2**64:016x}"
