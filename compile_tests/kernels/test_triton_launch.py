"""Does a repeated call launch just what Triton's own launcher would, and keep nothing alive?"""

import collections
import contextlib
import dataclasses
import functools
import gc
import json
import types
import weakref
from unittest import mock

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

import lfattn
from benchmarks.stubbed_launch import driver
from compile_tests.support.backends import interpreted_with_small_tiles
from compile_tests.support.plans import own_plans
from compile_tests.support.strategies import cases
from compile_tests.support.tools import backends_used, qkv
from lfattn.backends import plans, selection
from lfattn.backends import triton as backend
from lfattn.kernels.triton import content_bias, direct, launch, mask_tables
from lfattn.tools.selftest import Case, Sample, compare

KERNELS = [*launch.KERNELS.values(), mask_tables.tables_kernel, content_bias.buckets_kernel]


class Named:
    """In place of a compiled kernel. Each compile gives another `function`."""

    def __init__(self, gpu, source, target):
        self.function, self.packed_metadata = (source.name, id(self)), ("metadata", id(self))
        self.metadata, self._gpu = types.SimpleNamespace(target=target), gpu

    def launch_metadata(self, *_):
        return "for hooks"

    def run(self, *args):
        where, pointers, constants = args[:6], args[9], args[10:]
        addresses = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in pointers]
        self._gpu.launches.append((where, addresses, constants))


class Gpu:
    """Triton's launcher and its cache are real. What it compiles is only a name for its choice."""

    def __init__(self, arch):
        self.arch, self.device, self.stream = arch, 0, 0
        self.launches, self.asked = [], 0  # the second counts the calls of Triton's launcher

    @contextlib.contextmanager
    def running(self):
        stub = driver(self.arch, None, lambda: self.device)
        stub.get_current_stream = lambda device: (device, self.stream)
        run = JITFunction.run

        def counted(*args, **options):
            self.asked += 1
            return run(*args, **options)

        def binder(kernel):
            made = kernel.create_binder()
            kernel.compile = lambda source, target, options: Named(self, source, target)
            return made

        with contextlib.ExitStack() as stack:
            for kernel in KERNELS:
                caches = collections.defaultdict(functools.partial(binder, kernel))
                stack.enter_context(mock.patch.object(kernel, "device_caches", caches))
                stack.callback(setattr, kernel, "compile", triton.compile)
            for patch in (
                own_plans(),
                lfattn.use_backend("triton"),
                mock.patch.object(triton.runtime.driver, "_active", stub),
                mock.patch.object(JITFunction, "run", counted),
                mock.patch.object(launch, "architecture", lambda device: self.arch),
                mock.patch.object(backend, "check_device", lambda device, dtype: None),
            ):
                stack.enter_context(patch)
            yield self

    def record(self, sample):
        """The launches of a forward and backward, and the layouts of the results.

        Inputs keep their addresses. What is allocated is numbered as it appears in its pass.
        """
        inputs = [*sample.leaves.values(), *sample.masks, sample.grad_out, sample.buckets]
        given = {x.data_ptr() for x in inputs if x is not None} | {None}
        self.launches, call, seen = [], direct.Launcher.__call__, []

        def renumbered(launcher, tensors):
            call(launcher, tensors)
            made = {
                x.data_ptr(): (at, x.shape, x.stride(), x.dtype) for at, x in enumerate(tensors)
            }
            for where, addresses, constants in self.launches:
                seen.append((where, [x if x in given else made[x] for x in addresses], constants))
            self.launches = []

        with mock.patch.object(direct.Launcher, "__call__", renumbered):
            results = sample.run("triton")
        return seen, {name: (x.shape, x.stride(), x.dtype) for name, x in results.items()}


@contextlib.contextmanager
def the_long_way():
    """Every call is checked and planned anew, and goes through Triton's launcher."""
    with (
        mock.patch.object(plans, "_plans", collections.OrderedDict()),
        mock.patch.object(direct, "known_kernels", direct.known_kernels.__wrapped__),
    ):
        yield


@contextlib.contextmanager
def tf32(allowed):
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def move(sample, which, elements, huge):
    """Puts one tensor elsewhere in memory, with the same shape and strides."""

    def moved(x):
        extent = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        # Pages that are never touched cost nothing.
        room = 2**31 // x.element_size() + 1 if huge else extent + 1 + elements
        return x.new_empty(room).as_strided(x.shape, x.stride(), elements).copy_(x)

    masks = [name for name, x in sample.masks._asdict().items() if x is not None]
    names = [*sample.leaves, *masks, "grad_out"]
    name = names[which % len(names)]
    if name in sample.leaves:
        sample.leaves[name] = moved(sample.leaves[name])
    elif name in masks:
        sample.masks = sample.masks._replace(**{name: moved(getattr(sample.masks, name))})
    else:
        sample.grad_out = moved(sample.grad_out)


# Fields of a case, each with a value that is not its default.
FIELDS = {
    "length": 32,
    "batch": 3,
    "size": 32,
    "value_size": 32,
    "dtype": torch.float16,
    "layouts": ("tokens",),
    "mask_dtype": torch.int64,
    "window": (2, 5),
    "causal": True,
    "global_share": 0.5,
    "global_qkv": True,
    "bias_reach": 4,
    "scale": 0.5,
    "softcap": 2.0,
    "dropout_p": 0.1,
    "through_lse": True,
    "content_columns": 6,
}
CHANGES = st.one_of(
    st.tuples(st.just("case"), st.sampled_from([*FIELDS])),
    st.tuples(st.just("length"), st.integers(1, 40)),
    st.tuples(st.just("move"), st.tuples(st.integers(0, 20), st.integers(1, 16), st.booleans())),
    st.tuples(st.just("device"), st.integers(1, 2)),
    st.tuples(st.just("stream"), st.integers(1, 2)),
    st.tuples(st.just("tf32"), st.booleans()),
)
NOT_EMPTY = cases(small=True, content=True).filter(lambda case: case.length > 0)


def check_launches(arch, case, other, changes):
    """Each call differs from the first in one thing, which a wrong key would overlook."""
    with Gpu(arch).running() as gpu:
        for kind, value in [(None, None), *changes, (None, None)]:
            fields = {"case": {value: getattr(other, str(value), 0)}, "length": {kind: value}}
            sample = Sample(dataclasses.replace(case, **fields.get(kind, {})))
            if kind == "move":
                move(sample, *value)
            gpu.device, gpu.stream = (value if kind == x else 0 for x in ("device", "stream"))
            with tf32(kind == "tf32" and value):
                first, asked = gpu.record(sample), gpu.asked
                again = gpu.record(sample)
                assert gpu.asked == asked
                with the_long_way():
                    expected = gpu.record(sample)
            assert gpu.asked - asked == len(expected[0]) >= 3
            assert first == expected
            assert again == expected


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("arch", [90, "gfx942"])
def test_the_short_way_launches_what_tritons_launcher_would(arch):
    @settings(max_examples=settings().max_examples // 3)
    @given(NOT_EMPTY, NOT_EMPTY, st.lists(CHANGES, min_size=4, max_size=8))
    def check(case, other, changes):
        check_launches(arch, case, other, changes)

    check()


@pytest.mark.parametrize("arch", [90, "gfx942"])
def test_the_short_way_sees_each_change_that_chance_may_leave_out(arch):
    case = Case(20, (3, 3), size=20, global_share=0.2, bias_reach=2, layouts=("heads",))
    changes = [("case", name) for name in FIELDS] + [("device", 1), ("stream", 1), ("tf32", True)]
    # With one more token, the heads' stride is no multiple of 16.
    changes += [("length", 21), ("move", (0, 1, False)), ("move", (0, 16, True))]
    check_launches(arch, case, Case(**FIELDS), changes)


def step(length=20, **options):
    inputs = qkv(length=length, size=16, requires_grad=True, **options)
    is_global = (torch.arange(length) == 0).repeat(2, 1)
    out = lfattn.sliding_window(*inputs, 4, global_attention_mask=is_global)
    return [*inputs, is_global, out, *torch.autograd.grad(out, inputs, out.detach())]


def test_a_new_length_needs_no_new_answer_from_triton():
    with Gpu(90).running() as gpu:
        step(21)
        step(23)
    assert (gpu.asked, len(gpu.launches)) == (5, 10)


def test_an_unchecked_release_of_triton_launches_for_itself(monkeypatch):
    assert triton.__version__.startswith(direct.CHECKED)
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    with Gpu(90).running() as gpu:
        step()
        step()
    assert (gpu.asked, len(gpu.launches)) == (10, 10)


@pytest.mark.parametrize("first_misfit", range(5))
def test_a_direct_launch_that_does_not_fit_is_left_to_triton(first_misfit, monkeypatch):
    def run(kernel, *args):
        is_direct = type(args[9]) is tuple
        if is_direct and len(gpu.launches) >= 5 + first_misfit:
            raise TypeError("function takes exactly 14 arguments")
        fitting(kernel, *args)

    fitting = Named.run
    monkeypatch.setattr(Named, "run", run)
    with Gpu(90).running() as gpu:
        for _ in range(3):
            step()
    # None is lost, and none runs twice, which would add its terms twice.
    assert [where for where, *_ in gpu.launches] == [where for where, *_ in gpu.launches[:5]] * 3


def test_plans_are_bounded_and_hold_no_tensor(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 6)
    with Gpu(90).running():
        for length in range(20, 30):
            references = [weakref.ref(x) for x in step(length)]
        gc.collect()
        assert len(plans._plans) == 6
        assert not any(reference() is not None for reference in references)


def test_a_kept_plan_computes_with_the_new_data():
    case = Case(40, (5, 5), 1, 1, 2, global_share=0.1, bias_reach=2, dropout_p=0.2, dilation=(1, 2))
    with interpreted_with_small_tiles():
        Sample(dataclasses.replace(case, layouts=("columns",))).run("triton")
        sample = Sample(dataclasses.replace(case, layouts=("columns",), seed=1))
        with mock.patch.object(backend, "prepare", side_effect=AssertionError("planned again")):
            found = sample.run("triton")
    compare(sample, found)


def test_a_kept_plan_serves_only_its_backend_and_hides_no_bad_input():
    with Gpu(90).running():
        step()
        with backends_used() as used:
            step()
            with lfattn.use_backend("chunks"):
                step()
        assert used == ["triton", "triton", "chunks", "chunks"]
        query, key, value = qkv(size=16)
        lfattn.sliding_window(query, key, value, 4)
        with pytest.raises(ValueError, match="key is on meta"):
            lfattn.sliding_window(query, key.to("meta"), value, 4)


def test_a_plain_training_step_is_dispatched_once():
    counts = collections.Counter()
    call = torch._ops.OpOverload.__call__

    def counted(op, *args):
        counts[op.name()] += 1
        return call(op, *args)

    with Gpu(90).running(), mock.patch.object(torch._ops.OpOverload, "__call__", counted):
        step()
    assert counts == {"lfattn::sliding_window": 1}


def test_modes_and_lazy_views_still_go_through_the_dispatcher():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    with interpreted_with_small_tiles(), lfattn.use_backend("triton"):
        query, key, value = inputs = qkv(1, 1, requires_grad=True)
        out = lfattn.sliding_window(*inputs, 4)
        plain = torch.autograd.grad(out, query, out, retain_graph=True)[0]
        negated = torch.autograd.grad(out, query, out._neg_view(), retain_graph=True)[0]
        torch.testing.assert_close(negated, -plain)
        torch.testing.assert_close(lfattn.sliding_window(query, key, value._neg_view(), 4), -out)
        with Watch():
            torch.autograd.grad(out, query, out)
            lfattn.sliding_window(*inputs, 4)
    ours = [name for name in seen if name.startswith("lfattn")]
    assert ours == ["lfattn::_sliding_window_backward", "lfattn::sliding_window"]


@pytest.mark.parametrize(
    "group, name, value",
    [
        ("runtime", "launch_enter_hook", print),
        ("runtime", "launch_exit_hook", print),
        ("runtime", "debug", True),
        ("compilation", "instrumentation_mode", "consan"),
    ],
)
def test_tritons_own_tools_see_every_launch(group, name, value):
    with Gpu(90).running() as gpu:
        step()
        with mock.patch.object(getattr(triton.knobs, group), name, value):
            step()
        assert gpu.asked == 10
        step()
    assert gpu.launches[10][0] == gpu.launches[0][0]


@pytest.mark.parametrize("hook", ["jit_cache_hook", "jit_post_compile_hook"])
def test_a_jit_hook_gets_each_kernel_as_json(hook):
    names = []

    def note(compile, **_):
        names.append(json.loads(compile["specialization_data"])["name"].rpartition(".")[2])

    with Gpu(90).running() as gpu, mock.patch.object(triton.knobs.runtime, hook, note):
        step()
    assert set(names) == {"tables_kernel", "forward_kernel", "query_kernel", "key_kernel"}
    assert len(gpu.launches) == 5


@pytest.mark.parametrize(
    "error, advice",
    [
        (RuntimeError("Failed to find C compiler. Please specify"), "needs a C compiler"),
        (OutOfResources(2, 1, "shared memory"), "too small"),
        (PermissionError(13, "Permission denied"), "TRITON_CACHE_DIR"),
        (AssertionError("libcuda.so cannot found!"), "GPU's driver"),
        (KeyError("tile_m"), "a bug in lfattn or in Triton"),
    ],
)
def test_a_failure_gets_its_own_advice(error, advice):
    with Gpu(90).running(), mock.patch.object(Named, "run", side_effect=error):
        with pytest.raises(lfattn.BackendError, match=advice) as caught:
            step()
    assert caught.value.__cause__ is error
    assert ("needs a C compiler" in str(caught.value)) == ("C compiler" in advice)


def test_an_old_triton_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(backend, "_version", lambda: "3.5.1")
    with Gpu(90).running(), mock.patch.object(Named, "run", side_effect=TypeError("no such")):
        with pytest.raises(lfattn.BackendError, match=r"3\.6 or later, and this is 3\.5\.1"):
            step()


def test_auto_falls_back_when_a_kept_plan_fails(monkeypatch):
    monkeypatch.setitem(selection._FASTEST_FIRST, "cpu", ("triton", "chunks"))
    monkeypatch.setattr(selection, "_broken", set())
    with Gpu(90).running(), lfattn.use_backend("auto"):
        step()
        with mock.patch.object(Named, "run", side_effect=KeyError("tile_m")):
            with pytest.warns(UserWarning, match="slower backend.*tile_m"):
                query, key, value, is_global, out, *_ = step()
    with lfattn.use_backend("dense"):
        expected = lfattn.sliding_window(query, key, value, 4, global_attention_mask=is_global)
    torch.testing.assert_close(out, expected)
