"""Does the op bear threads, forks, interrupts and long service?"""

import _thread
import functools
import operator
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lfattn
from compile_tests.support.models import tiny, tokens
from compile_tests.support.tools import qkv, run_python
from lfattn.kernels.tvm.cpu import library, threads


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A process that was started in the background ignores it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def step(inputs, window=64):
    inputs = [x.detach().requires_grad_() for x in inputs]
    first = torch.arange(inputs[0].shape[2]).expand(len(inputs[0]), -1) == 0
    out = lfattn.sliding_window(*inputs, window, global_attention_mask=first)
    return out, *torch.autograd.grad(out, inputs, out)


@pytest.mark.parametrize("backend", ["tvm", "chunks"])
def test_calls_from_several_threads(backend, monkeypatch):
    monkeypatch.setattr(library, "_loaded", {})  # so that they also race to load the kernels
    work = [qkv(length=300 + 37 * index, size=32) for index in range(24)]
    with lfattn.use_backend(backend), ThreadPoolExecutor(6) as pool:
        torch.testing.assert_close(list(pool.map(step, work)), list(map(step, work)))


def test_one_patched_model_serves_several_threads():
    model = lfattn.patch(tiny("mpnet"), window=4, max_length=100)
    work = [tokens(50 + index) for index in range(24)]
    for index, inputs in enumerate(work):
        inputs["global_attention_mask"] = (inputs["input_ids"] % 24 == index).long()

    def encode(inputs):
        return model(**inputs).last_hidden_state

    with ThreadPoolExecutor(6) as pool:
        torch.testing.assert_close(list(pool.map(encode, work)), list(map(encode, work)))


def test_dataloader_workers_after_the_parent_has_used_the_op():
    code = """
        import torch, lfattn
        data = list(torch.randn(4, 1, 4, 900, 32))
        def attend(x):
            return lfattn.sliding_window(x, x, x, 256)
        def both(x):  # the parent has not loaded the second kernel
            return attend(x), attend(x.bfloat16()).float()
        expected = list(map(attend, data))
        loader = torch.utils.data.DataLoader(
            data, None, num_workers=2, collate_fn=both, multiprocessing_context="fork", timeout=300
        )
        for (exact, rough), truth in zip(loader, expected, strict=True):
            torch.testing.assert_close(exact, truth)
            torch.testing.assert_close(rough, truth, atol=0.05, rtol=0.02)
        print("agrees")
    """
    assert run_python(code) == "agrees"


@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_ends_a_long_call_early_and_harms_nothing(count, monkeypatch):
    torch.set_num_threads(count)
    small, real, batches = qkv(), library.kernel("forward", torch.float32), []
    expected = step(small)

    def interrupted(*arguments):
        if arguments[-1] > 0:  # or it only asks how much scratch is needed
            batches.append(arguments[-2:])
            if arguments[-2] == 0:
                os.kill(os.getpid(), signal.SIGINT)
        return real(*arguments)

    long = torch.ones(1, 1, 1, 64).expand(1, 1, 2**21, 64)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(library, "kernel", lambda *_: interrupted)
        lfattn.sliding_window(long, long, long, 2048)
    first, last = batches[0]
    assert last - first == 1  # of 64 tasks, though there is one head
    assert len(batches) < 32
    torch.testing.assert_close(step(small), expected, rtol=0, atol=0)


def test_a_ctrl_c_that_is_pending_as_the_threads_start_is_not_lost(monkeypatch):
    def interrupt_and_run(*arguments):
        # All in C, so that Python first notices the signal inside the callback.
        steps = (_thread.interrupt_main, functools.partial(real, *arguments))
        list(map(operator.methodcaller("__call__"), steps))

    real = threads.parallel_for()
    monkeypatch.setattr(threads, "parallel_for", lambda: interrupt_and_run)
    with pytest.raises(KeyboardInterrupt):
        threads.run(4, 2, 1, lambda *_: None)


@pytest.mark.sweep
@pytest.mark.parametrize("module", ["tvm_ffi.core", "tvm.target"])
def test_the_first_call_survives_a_ctrl_c_in_an_import(module, tmp_path):
    code = """
        import os, signal, sys, time, warnings, torch, lfattn
        from compile_tests.support.tools import backends_used
        class Interrupt:
            def find_spec(self, name, *_):
                if name == sys.argv[1]:
                    sys.meta_path.remove(self)
                    os.kill(os.getpid(), signal.SIGINT)
                    time.sleep(0.2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, Interrupt())
        warnings.filterwarnings("error", "lfattn")
        x = torch.ones(1, 1, 9, 4)
        try:
            lfattn.diagonal_mm(x, x, 2, mode="scores")
        except KeyboardInterrupt:
            with backends_used() as used:
                out = lfattn.diagonal_mm(x, x, 2, mode="scores")
            print(used, out[0, 0, 0].tolist())
    """
    assert run_python(code, module, LFATTN_CACHE_DIR=tmp_path) == "['tvm'] [0.0, 4.0, 4.0]"


@pytest.mark.sweep
@pytest.mark.parametrize("module", ["tvm_ffi.core", "tvm.target"])
def test_a_child_forked_during_the_first_call_makes_its_own(module, tmp_path):
    code = """
        import os, signal, sys, threading, time, torch, lfattn
        importing = threading.Event()
        def note(event, args):
            if event == "import" and args[0] == sys.argv[1] and not importing.is_set():
                importing.set()
                time.sleep(0.2)
        def call():
            x = torch.ones(1, 1, 9, 4)
            return int(lfattn.diagonal_mm(x, x, 2, mode="scores").max())
        sys.addaudithook(note)
        threading.Thread(target=call).start()
        assert importing.wait(300)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(call())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code, module, LFATTN_CACHE_DIR=tmp_path, LFATTN_BACKEND="tvm") == "4"


@pytest.mark.sweep
def test_ten_thousand_calls_keep_memory_flat_and_build_nothing():
    code = """
        import gc, psutil, random, torch, lfattn
        from lfattn.kernels.tvm.cpu import library
        data, chance = torch.randn(1, 2, 400, 16), random.Random(0)
        def serve(calls):
            for _ in range(calls):
                x = data[:, :, : chance.randint(1, 400)].requires_grad_()
                out = lfattn.sliding_window(
                    x, x, x, 2 * chance.randint(0, 300), dilation=chance.randint(1, 9),
                    global_attention_mask=x[:, 0, :, 0] > 2,
                )
                out.backward(out)
            gc.collect()
            return psutil.Process().memory_info().rss / 2**20, len(gc.get_objects())
        before = serve(1000)
        library._load = None  # any further build or load would now fail
        print(*(b - a for a, b in zip(before, serve(9000))))
    """
    megabytes, objects = map(float, run_python(code, LFATTN_BACKEND="tvm").split())
    assert megabytes < 8  # a leak of 1 kB a call would show
    assert objects < 1000
