"""Is the backend that was asked for the one that runs?"""

import threading
import warnings

import pytest
import torch

import lfattn
from compile_tests.support.tools import backends_used, qkv, run_python
from lfattn.backends import selection
from lfattn.kernels.tvm import toolchain
from lfattn.kernels.tvm.cpu import library


def step(**options):
    with backends_used() as used:
        lfattn.sliding_window(*qkv(requires_grad=True, **options), 4).sum().backward()
    return used


@pytest.mark.parametrize(
    "text, name", [("", "tvm"), ("auto", "tvm"), (" Chunks ", "chunks"), ("DENSE", "dense")]
)
def test_the_variable_picks_the_backend(monkeypatch, text, name):
    monkeypatch.setenv("LFATTN_BACKEND", text)
    assert step() == [name, name]


def test_use_backend_overrides_nests_and_reaches_other_threads(monkeypatch):
    monkeypatch.setenv("LFATTN_BACKEND", "tvm")
    seen = []
    with lfattn.use_backend("chunks"):
        with lfattn.use_backend("dense"):
            assert step() == ["dense", "dense"]
        thread = threading.Thread(target=lambda: seen.append(selection.requested()))
        thread.start()
        thread.join()
    assert seen == ["chunks"]
    assert step() == ["tvm", "tvm"]


def test_an_unknown_name_lists_the_known(monkeypatch):
    with pytest.raises(ValueError, match=r"is 'cuda'.*auto, .*chunks"), lfattn.use_backend("cuda"):
        pass
    monkeypatch.setenv("LFATTN_BACKEND", "flash")
    with pytest.raises(ValueError, match=r"LFATTN_BACKEND is 'flash'.*auto, .*chunks"):
        step()


def test_a_named_backend_never_falls_back_and_auto_does_quietly():
    with lfattn.use_backend("tvm"), pytest.raises(lfattn.BackendError, match=r"float64.*chunks"):
        step(dtype=torch.float64)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lfattn")
        assert step(dtype=torch.float64) == ["chunks", "chunks"]


def test_without_tvm(monkeypatch):
    monkeypatch.setattr(toolchain, "has_compiler", lambda: False)
    assert step() == ["chunks", "chunks"]
    with lfattn.use_backend("tvm"), pytest.raises(lfattn.BackendError, match="pip install"):
        step()


def test_auto_warns_once_about_a_broken_backend(monkeypatch):
    def fail(*_):
        raise OSError("no such library")

    monkeypatch.setattr(library, "kernel", fail)
    monkeypatch.setattr(selection, "_broken", set())
    with pytest.warns(UserWarning, match="slower backend.*no such library") as caught:
        assert step() + step() == ["chunks"] * 4
    assert sum("slower backend" in str(warning.message) for warning in caught) == 1
    with lfattn.use_backend("tvm"), pytest.raises(lfattn.BackendError, match="no such library"):
        step()


def test_dense_refuses_what_cannot_fit():
    with lfattn.use_backend("dense"), pytest.raises(lfattn.BackendError, match="100000 x 100000"):
        lfattn.sliding_window(*qkv(1, 1, 100_000, 1), 4)


def test_an_old_gpu_is_found_out_once_and_before_any_compiler_is_imported():
    code = """
        import sys
        from unittest import mock
        import pytest, torch, lfattn
        from lfattn.backends import triton, tvm
        from lfattn.core.call import QKV, Call
        from lfattn.core.pattern import Pattern

        x = mock.Mock(device=torch.device("cuda", 0), is_cpu=False, dtype=torch.float16)
        with mock.patch.object(torch.cuda, "get_device_capability", return_value=(7, 5)) as asked:
            for backend in (triton, tvm) * 2:
                with pytest.raises(lfattn.BackendError, match="8.0 or later, got 7.5"):
                    backend.prepare(Call(QKV(x, x, x), Pattern(1, 1)), False)
        print(asked.call_count, [x for x in ("triton", "tvm") if x in sys.modules])
    """
    assert run_python(code).strip() == "1 []"
