"""Is each platform asked only for packages that have a wheel there, and that we use there?"""

import pytest
from packaging.requirements import Requirement
from setuptools.config.pyprojecttoml import load_file  # Python 3.10 has no tomllib

from compile_tests.support.tools import ROOT

PROJECT = load_file(ROOT / "pyproject.toml")["project"]
CUDA = {"nvidia-cuda-crt", "triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"}
# By `sys.platform` and `platform.machine()`, from the wheels that these packages have published.
PLATFORMS = {
    ("linux", "x86_64"): {"apache-tvm", *CUDA},
    ("linux", "aarch64"): {"apache-tvm", *CUDA},
    ("linux", "ppc64le"): set(),
    ("linux", "riscv64"): set(),
    ("linux", "s390x"): set(),
    ("darwin", "arm64"): {"apache-tvm"},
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
