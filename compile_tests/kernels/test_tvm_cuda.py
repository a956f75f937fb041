"""With no GPU: does the CUDA source compile well, need its barriers, and travel without TVM?"""

import re
from unittest import mock

import pytest
import torch

import lfattn
from compile_tests.semantics.test_diagonal_mm import check
from compile_tests.support.compiler import disassemble
from compile_tests.support.emulator import emulated
from compile_tests.support.tools import run_python
from lfattn.kernels.tvm.cuda import driver, sources
from lfattn.kernels.tvm.cuda.interface import VARIANTS, Variant
from lfattn.tools.cli import main
from lfattn.tools.selftest import Case

BARRIER = "__syncthreads();"


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("arch", [80, 90])
def test_compiles_with_what_pip_installs(arch, monkeypatch):
    wheels = [folder for folder in driver._header_folders() if "nvidia" in folder.parts]
    monkeypatch.setattr(driver, "_header_folders", lambda: wheels)
    monkeypatch.setenv("PATH", "")
    for variant in VARIANTS:
        usage, sass = disassemble(driver.compile_cubin(sources.source(variant), arch))
        assert re.search(r"STACK:(\d+)", usage)[1] == "0"
        assert int(re.search(r"SHARED:(\d+)", usage)[1]) <= 48 * 1024
        assert ("HMMA" in sass) == (variant.dtype != "float32")


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("mode", ["scores", "context"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_barrier_is_needed(mode, dtype):
    source = sources.source(Variant.of(mode, dtype, dtype))
    pieces, case = source.split(BARRIER), Case(200, (70, 20), 1, 2, size=80, dtype=dtype)
    assert len(pieces) > 2
    with emulated(), lfattn.use_backend("tvm"):
        check(case, mode)
    for cut in range(1, len(pieces)):
        broken = BARRIER.join(pieces[:cut]) + BARRIER.join(pieces[cut:])
        with emulated({source: broken}), lfattn.use_backend("tvm"):
            with pytest.raises(AssertionError, match="not close"):
                check(case, mode)


class FakeDriver:
    """The calls that the launcher may make, over a thread's stack of contexts."""

    def __init__(self):
        from cuda.bindings import driver as real

        self.CUstream, self.codes = real.CUstream, real.CUresult
        self.ok = self.launch_status = real.CUresult.CUDA_SUCCESS
        self.contexts, self.launches = ["the caller's"], []

    def cuDeviceGet(self, index):
        return self.ok, index

    def cuDevicePrimaryCtxRetain(self, device):
        return self.ok, f"primary {device}"

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (self.ok,)

    def cuCtxPopCurrent(self):
        return self.ok, self.contexts.pop()

    def cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF")
        return self.ok, self.contexts[-1]

    def cuModuleGetFunction(self, module, name):
        return self.ok, f"{name.decode()} in {module}"

    def cuLaunchKernel(self, *arguments):
        *launch, stream, parameters, _ = arguments
        self.launches.append((self.contexts[-1], *launch, int(stream), parameters))
        return (self.launch_status,)


def test_a_launch_uses_the_tensors_device_and_stream_and_restores_the_context(monkeypatch):
    fake, device = FakeDriver(), torch.device("cuda", 3)
    monkeypatch.setattr("cuda.bindings.driver", fake)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", {device: mock.Mock(cuda_stream=77)}.get)

    start = driver.load(sources.source(VARIANTS[0]), "scores_kernel", device)
    assert fake.contexts == ["the caller's"]
    start(10, 128, 4096)
    function = "scores_kernel in primary 3"
    assert fake.launches == [("primary 3", function, 10, 1, 1, 128, 1, 1, 0, 77, 4096)]
    fake.launch_status = fake.codes.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        start(10, 128, 4096)
    assert fake.contexts == ["the caller's"]


@pytest.mark.sweep
def test_a_prebuilt_folder_serves_without_tvm(tmp_path):
    code = """
        import sys
        sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
        import torch, lfattn
        from compile_tests.support.emulator import emulated
        from lfattn.tools.selftest import Case, Sample, compare
        sample = Sample(Case(100, (9, 9), dtype=torch.bfloat16, global_share=0.1))
        try:
            with emulated():
                compare(sample, sample.run("tvm"))
            print("right")
        except lfattn.BackendError as error:
            print(error)
    """
    assert "lfattn build" in run_python(code, LFATTN_CACHE_DIR=tmp_path)
    main(["build", str(tmp_path)])
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2**20
    assert run_python(code, LFATTN_CACHE_DIR=tmp_path) == "right"
