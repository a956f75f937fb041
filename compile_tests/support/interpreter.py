"""Runs the real Triton kernels on the CPU for a while, with bounds checks and a right bfloat16.

`TRITON_INTERPRET=1` would rule out compiling in the same process, checks no bounds, and gets
bfloat16 wrong. All of Triton's private API that the interpreter needs is touched here.
"""

import contextlib
import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from compile_tests.support.plans import own_plans
from lfattn.backends import triton as backend

Builder = interpreter.InterpreterBuilder


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


class _Memory:
    """The addresses of the elements of a launch's tensors. Gaps between rows don't count."""

    def __init__(self, arguments):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        self.addresses = np.unique(np.concatenate([self._of(x) for x in tensors]))

    @staticmethod
    def _of(x):
        offsets = np.zeros((), np.int64)
        for size, stride in zip(x.shape, x.stride(), strict=True):
            offsets = offsets[..., None] + np.arange(size) * stride
        return (x.data_ptr() + offsets.ravel() * x.element_size()).astype(np.uint64)

    def check(self, pointers, mask):
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        nearest = self.addresses.take(np.searchsorted(self.addresses, touched), mode="clip")
        if (nearest != touched).any():
            raise IndexError("a kernel reached outside its tensors")


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(
        (handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32
    )


def _cast(original, builder, source, target):
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return _widened(source)
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)
    return original(builder, source, target)


def _dot(original, builder, a, b, *rest):
    return original(builder, _widened(a), _widened(b), *rest)


def _index_by_item(original, tensor, scope):
    original(tensor, scope)
    # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
    scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))


def shuffled(count):
    """A GPU starts and ends its programs in no promised order."""
    return random.Random(count).sample(range(count), count)


@contextlib.contextmanager
def interpreted(order=shuffled):
    """`order` gives, for a number of programs, the order in which they run."""
    launch = {}

    def run(kernel, *args, grid, warmup, **options):
        launch["memory"], launch["order"] = _Memory(args), order(grid[0])
        # Triton's own library functions see the language through both modules.
        scopes = [interpreter._patch_lang(x.fn) for x in (kernel, tl.cdiv)]
        try:
            with np.errstate(all="ignore"):
                _interpreted(kernel.fn).run(*args, grid=grid, warmup=warmup, **options)
        finally:
            for scope in reversed(scopes):
                scope.restore()

    def call(function, *args, **kwargs):
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    def checked(pointers_at, mask_at):
        def access(original, builder, *args, **kwargs):
            launch["memory"].check(args[pointers_at], args[mask_at])
            return original(builder, *args, **kwargs)

        return access

    def around(owner, name, wrapper):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: wrapper(original, *a, **k))

    builder = interpreter.interpreter_builder
    # Outside debug mode, the overflow checks are computed and then thrown away.
    quick = dataclasses.replace(builder.options, sanitize_overflow=False)
    patches = [
        own_plans(),
        mock.patch.object(builder, "options", quick),
        mock.patch.object(backend, "check_device", lambda device, dtype: None),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(JITFunction, "__call__", call),
        around(interpreter, "_patch_lang_tensor", _index_by_item),
        around(Builder, "create_masked_load", checked(0, 1)),
        around(Builder, "create_masked_store", checked(0, 2)),
        around(Builder, "create_atomic_rmw", checked(1, 3)),
        around(Builder, "cast_impl", _cast),
        around(
            Builder,
            "create_fp_to_fp",
            lambda f, b, x, t, r: _cast(lambda *_: f(b, x, t, r), b, x, t),
        ),
        around(Builder, "create_dot", _dot),
        around(Builder, "set_grid_idx", lambda f, b, x, y, z: f(b, launch["order"][x], y, z)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
