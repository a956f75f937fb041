"""A pass over the GPU, worked out once: what it reads, allocates, launches and returns."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.core.call import Plan
from lfattn.core.dispatch import allocator
from lfattn.core.layout import head_strides
from lfattn.kernels.triton.direct import Launch, Launcher

Change = Callable[[Tensor], Tensor]


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def heads_allocation(like: Tensor, dim: int, dtype: torch.dtype) -> Allocation:
    """(B, H, N, dim), with its axes in the order of `like`'s."""
    batch, heads, seqlen, _ = like.shape
    shape = batch, heads, seqlen, dim
    return Allocation(shape, head_strides(like, shape), dtype)


def dense_allocation(shape: Sequence[int], dtype: torch.dtype) -> Allocation:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return Allocation(tuple(shape), tuple(strides[::-1]), dtype)


def copied(allocation: Allocation, x: Tensor) -> Tensor:
    shape, strides, dtype = allocation
    return x.new_empty_strided(shape, strides, dtype=dtype).copy_(x)


class Planner:
    """Collects a pass. Tensors go by name, and the plan keeps none of them."""

    def __init__(self, device: torch.device) -> None:
        self.strides: dict[str, tuple[int, ...]] = {}  # as the kernels will find them
        self.launches: list[Launch] = []
        self._device = device
        self._inputs: dict[str, Tensor] = {}
        self._allocations: dict[str, Allocation] = {}
        self._before: dict[str, Change] = {}
        self._outputs: dict[str, Change | None] = {}

    def read(self, name: str, x: Tensor, as_it_lies: bool = True) -> None:
        """`name` is the op's. What the kernels can't read as it lies is made contiguous."""
        self._inputs[name] = x
        if as_it_lies and not x.is_neg():
            self.strides[name] = x.stride()
        else:
            allocation = dense_allocation(x.shape, x.dtype)
            self.strides[name] = allocation.strides
            self._before[name] = functools.partial(copied, allocation)

    def allocate(self, name: str, allocation: Allocation, zeroed: bool = False) -> None:
        self._allocations[name], self.strides[name] = allocation, allocation.strides
        if zeroed:
            self._before[name] = Tensor.zero_

    def scratch(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> None:
        self._allocations[name] = Allocation((size,), (1,), dtype)

    def output(self, name: str, after: Change | None = None) -> None:
        self._outputs[name] = after

    def finish(self) -> tuple[Plan, list[Tensor]]:
        """The plan, and the inputs that it was made for."""
        dtypes = {name: x.dtype for name, x in (self._inputs | self._allocations).items()}
        names = list(dtypes)
        launch, empty = Launcher(dtypes, self.launches), allocator(self._device)
        allocations = list(self._allocations.values())
        before = [(names.index(name), change) for name, change in self._before.items()]
        outputs = [(names.index(name), change) for name, change in self._outputs.items()]

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            tensors = [*inputs, *[empty(*allocation) for allocation in allocations]]
            for at, change in before:
                tensors[at] = change(tensors[at])
            launch(tensors)
            return [after(tensors[at]) if after else tensors[at] for at, after in outputs]

        return Plan(tuple(self._inputs), run), list(self._inputs.values())
