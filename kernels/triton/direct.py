"""Launches compiled kernels directly. All of Triton's private API that we need is touched here.

Triton's launcher inspects and hashes every argument to find the compiled kernel, which takes longer
than a short kernel runs. A `Launcher` asks it only if its answer could differ from one that
it gave before, or if Triton is a release that this file was not checked against.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

# To add one, run test_triton_launch.py on it, and read what its launcher makes of the arguments.
CHECKED = ("3.6.", "3.7.", "3.8.", "3.9.")


class Launch(NamedTuple):
    """`kernel[(programs,)](pointers(...), *constants, **options)`"""

    kernel: Any
    programs: int
    pointers: Any  # a NamedTuple class. Its fields name the tensors; absent ones are None.
    constants: tuple[Any, ...]  # numbers and tuples of them, and last the one `tl.constexpr`
    options: dict[str, Any]


class _Known:
    """What Triton chose for launches with one signature."""

    def __init__(self) -> None:
        self.kernels: dict[Hashable, list[Any]] = {}  # by `Launcher._variant`
        self.may_learn: bool = triton.__version__.startswith(CHECKED)
        self.backend: Any = None  # Triton's, if it looks at more of a tensor than its address


@functools.lru_cache(1024)
def known_kernels(signature: Hashable) -> _Known:
    return _Known()


def _signature(launch: Launch) -> Hashable:
    """Equal only for launches that Triton compiles alike, as it does those of most lengths."""
    *numbers, config = launch.constants
    return launch.kernel.fn, _kinds(numbers), config, *launch.options.items()


def _kinds(values: Sequence[Any]) -> tuple[Any, ...]:
    """Triton looks at whether an int is 1, a multiple of 16, or wide. Ours are never negative."""
    return tuple(
        [
            (x == 1, x % 16 == 0, x >> 31 > 0)
            if type(x) is int
            else (_kinds(x) if isinstance(x, tuple) else type(x))
            for x in values
        ]
    )


class Launcher:
    """Runs its launches in order, on tensors of these names and dtypes."""

    def __init__(self, dtypes: dict[str, torch.dtype], launches: Sequence[Launch]) -> None:
        index = {name: at for at, name in enumerate(dtypes)}
        self._launches = [
            (launch, operator.itemgetter(*[index.get(x, -1) for x in launch.pointers._fields]))
            for launch in launches
        ]
        self._known = known_kernels((*dtypes.items(), *map(_signature, launches)))

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        known, at = self._known, 0
        # Given addresses in place of tensors, Triton also skips a driver call for each.
        addresses: list[Any] = [x.data_ptr() for x in tensors]
        try:
            if known.kernels and not _is_watched():
                active = triton.runtime.driver.active
                device = active.get_current_device()
                if kernels := known.kernels.get(self._variant(device, tensors, addresses)):
                    stream = active.get_current_stream(device)
                    addresses.append(None)
                    for at, ((_, programs, _, constants, _), pick) in enumerate(self._launches):
                        kernel = kernels[at]
                        where = programs, 1, 1, stream, kernel.function, kernel.packed_metadata
                        # The three Nones are the hooks, and their metadata.
                        kernel.run(*where, None, None, None, pick(addresses), *constants)
                    return
        except Exception:
            # The call doesn't fit. If the launch itself is at fault, Triton will say so below.
            known.may_learn, known.kernels = False, {}

        padded = [*tensors, None]
        kernels = [
            x.kernel[(x.programs,)](x.pointers._make(pick(padded)), *x.constants, **x.options)
            for x, pick in self._launches[at:]
        ]
        # The interpreter compiles nothing, and a JIT hook may call a compile off.
        with contextlib.suppress(AttributeError, TypeError):
            is_compiled = all(hasattr(kernel, "packed_metadata") for kernel in kernels)
            if known.may_learn and is_compiled and not _is_watched():
                if (target := kernels[0].metadata.target).backend != "cuda":
                    known.backend = triton.compiler.make_backend(target)
                device = triton.runtime.driver.active.get_current_device()
                known.kernels[self._variant(device, tensors, addresses)] = kernels

    def _variant(self, device: int, tensors: Sequence[Tensor], addresses: list[int]) -> Hashable:
        """All that Triton's choice of kernels depends on, and that can change between calls."""
        if self._known.backend is None:
            all_aligned = math.gcd(16, *addresses) == 16
            return device, all_aligned or tuple([x % 16 == 0 for x in addresses])
        # On AMD, also whether a tensor's storage is within 2 GB.
        judge = self._known.backend.get_tensor_specialization
        return device, *[judge(x, align=True) for x in tensors]


def _is_watched() -> bool:
    """Profilers, sanitisers and debuggers work through Triton's own launcher."""
    runtime = triton.knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(
        getattr(enter, "calls", enter)  # a chain of hooks, one hook or None
        or getattr(leave, "calls", leave)
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or triton.knobs.compilation.instrumentation_mode
    )
