"""Runs the `tvm` backend's CUDA path on CPU tensors: the very source and launcher, built by g++."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

_ENTRY = """
extern "C" bool emulate(int blocks, int threads, void** parameters) {
  return emulator::launch([] { emulator::call(%s); }, blocks, threads, parameters);
}
"""


@functools.cache
def _build(source, name):
    with tempfile.TemporaryDirectory() as folder:
        library, headers = Path(folder, "kernel.so"), Path(__file__).with_name("cuda")
        options = ["-std=c++17", "-O2", "-march=native", "-w", "-shared", "-fPIC", f"-I{headers}"]
        command = ["g++", *options, "-xc++", "-", "-o", library]
        subprocess.run(command, input=source + _ENTRY % name, text=True, check=True)
        emulate = ctypes.CDLL(library).emulate
    emulate.argtypes, emulate.restype = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p], ctypes.c_bool
    return emulate


@contextlib.contextmanager
def emulated(replacements=None):
    """`replacements` maps a kernel's source to another to run in its place."""
    from lfattn.backends import tvm
    from lfattn.kernels.tvm.cuda import driver, launch

    on_cuda = tvm.for_device("cuda")

    def load(source, name, device):
        def start(*arguments):
            emulate = _build((replacements or {}).get(source, source), name)
            assert emulate(*arguments), "a divergent barrier or a misaligned fragment"

        return start

    def prepare(like, load):
        load(on_cuda)

    with (
        mock.patch.object(tvm, "for_device", lambda kind: on_cuda),
        mock.patch.object(tvm, "_prepare", prepare),
        mock.patch.object(driver, "load", load),
        mock.patch.object(launch, "loaded", {}),
        mock.patch.object(launch, "MAX_BLOCKS", 5),  # so that blocks stride over several tasks
    ):
        yield
