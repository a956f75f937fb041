"""Is each platform asked only for packages that have a wheel there, and that we use there?"""

import types

import pytest
from packaging.requirements import Requirement
from setuptools.config.pyprojecttoml import load_file  # Python 3.10 has no tomllib

import lfattn
from compile_tests.support.tools import ROOT, backends_used, qkv
from lfattn.kernels.tvm import toolchain

PROJECT = load_file(ROOT / "pyproject.toml")["project"]
TVM = {"apache-tvm", "apache-tvm-ffi-orcjit"}
CUDA = {"nvidia-cuda-crt", "triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"}
# By `sys.platform` and `platform.machine()`, from the wheels that these packages have published.
PLATFORMS = {
    ("linux", "x86_64"): TVM | CUDA,
    ("linux", "aarch64"): TVM | CUDA,
    ("linux", "ppc64le"): set(),
    ("linux", "riscv64"): set(),
    ("linux", "s390x"): set(),
    ("darwin", "arm64"): TVM,
    ("darwin", "x86_64"): set(),
    ("win32", "AMD64"): set(),
    ("win32", "ARM64"): set(),
}


def marked_for(system, machine):
    lists = PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()
    requirements = [Requirement(line) for lines in lists for line in lines]
    where = {"sys_platform": system, "platform_machine": machine}
    return {x.name for x in requirements if x.marker and x.marker.evaluate(where)}


@pytest.mark.parametrize("system, machine", PLATFORMS)
def test_markers(system, machine):
    assert marked_for(system, machine) == PLATFORMS[system, machine]


def pretend(monkeypatch, system, machine):
    monkeypatch.setattr(toolchain, "sys", types.SimpleNamespace(platform=system))
    monkeypatch.setattr(toolchain, "platform", types.SimpleNamespace(machine=lambda: machine))


@pytest.mark.parametrize("system, machine", PLATFORMS)
def test_tvm_is_advised_only_where_it_is_required(system, machine, monkeypatch):
    pretend(monkeypatch, system, machine)
    monkeypatch.setattr(toolchain, "has_compiler", lambda: False)
    with lfattn.use_backend("tvm"), pytest.raises(lfattn.BackendError) as caught:
        lfattn.sliding_window(*qkv(), 4)
    assert ("pip install" in str(caught.value)) == ("apache-tvm" in marked_for(system, machine))


@pytest.mark.filterwarnings("error:lfattn")
def test_windows_leaves_an_installed_tvm_alone(monkeypatch):
    pretend(monkeypatch, "win32", "AMD64")
    with backends_used() as names:
        lfattn.sliding_window(*qkv(), 4)
    assert names == ["chunks"]
