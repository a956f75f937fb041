"""Runs the `tvm` backend's NEON kernels under qemu: the very generator, target and launcher."""

import atexit
import contextlib
import ctypes
import functools
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch

QEMU, COMPILER = "qemu-aarch64", "aarch64-linux-gnu-gcc"
PACKAGES = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
CPU = "cortex-a72"  # the first Graviton's. It is Armv8.0, so any later instruction traps.
LINUX = "aarch64-linux-gnu"

_INTEGER, _FLOAT, _TENSOR = range(3)  # as in arm_harness.c
_DLPACK_CODES = {torch.int16: 0, torch.int64: 0, torch.uint8: 1, torch.float32: 2}


@functools.cache
def require_tools():
    if missing := [tool for tool in (QEMU, COMPILER) if not shutil.which(tool)]:
        raise RuntimeError(
            f"The Arm tests need {' and '.join(missing)}. On Debian: apt-get install {PACKAGES}"
        )


def build(variant, triple=LINUX):
    """As `library` builds it on an Arm machine, where the triple is LLVM's default."""
    from lfattn.kernels.tvm import toolchain
    from lfattn.kernels.tvm.cpu import library

    builder = toolchain.import_generator("lfattn.kernels.tvm.cpu.build")
    return builder.build(variant, dict(library.PROCESSORS["neon"].target, mtriple=triple))


class Kernel:
    """Called like a TVM function. Each call copies the tensors to a qemu process, and back."""

    def __init__(self, variant):
        from tvm_ffi.libinfo import find_dlpack_include_path, find_include_path

        self.variant, self._process, self._lock = variant, None, threading.Lock()
        self._folder = Path(tempfile.mkdtemp(prefix="lfattn-arm-"))
        atexit.register(self._clean_up)
        self.object, self._program = self._folder / "kernel.o", self._folder / "kernel"
        build(variant).write_to_file(str(self.object))
        options = ["-O1", "-static", f"-DKERNEL=__tvm_ffi_{variant.name}"]
        options += [f"-I{find_include_path()}", f"-I{find_dlpack_include_path()}"]
        sources = Path(__file__).with_name("arm_harness.c"), self.object
        subprocess.run([COMPILER, *options, *sources, "-lm", "-o", self._program], check=True)

    def __call__(self, *arguments):
        storages, words = _encode(arguments)
        # Whole storages come back, so a second thread would undo what the first wrote.
        with self._lock:
            try:
                return self._exchange(storages, words)
            except (BrokenPipeError, EOFError):
                code, errors = self._stop()
                raise RuntimeError(f"{self.variant} ended with {code}: {errors}") from None
            except BaseException:
                self._stop(kill=True)  # its reply would be taken for the next call's
                raise

    def _exchange(self, storages, words):
        if self._process is None:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [QEMU, "-cpu", CPU, self._program]
            # A crash leaves its core file in the working directory.
            self._process = subprocess.Popen(command, cwd=self._folder, **pipes)
        request, reply = self._process.stdin, self._process.stdout
        request.write(_words(len(storages)))
        for storage in storages:
            request.write(_words(len(storage)))
            request.write(storage)
        request.write(words)
        request.flush()
        result = ctypes.c_int64()
        for target in (result, *storages):
            if reply.readinto(target) != ctypes.sizeof(target):
                raise EOFError
        return result.value

    def _stop(self, kill=False):
        process, self._process = self._process, None
        if process is None:
            return None
        if kill:
            process.kill()
        errors = process.communicate()[1].decode()
        return process.returncode, errors

    def _clean_up(self):
        self._stop(kill=True)
        shutil.rmtree(self._folder, ignore_errors=True)


def _words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _encode(arguments):
    """The memory behind the tensors, and the arguments as the harness reads them."""
    places, words = {}, _words(len(arguments))
    for x in arguments:
        if isinstance(x, int):
            words += _words(_INTEGER, x)
        elif isinstance(x, float):
            words += _words(_FLOAT) + struct.pack("<d", x)
        else:
            x = x if isinstance(x, torch.Tensor) else torch.from_dlpack(x)
            storage, size = x.untyped_storage(), x.element_size()
            index = places.setdefault((storage.data_ptr(), storage.nbytes()), len(places))
            words += _words(_TENSOR, index, x.storage_offset() * size)
            words += _words(_DLPACK_CODES[x.dtype], 8 * size, x.dim(), *x.shape, *x.stride())
    return [(ctypes.c_char * size).from_address(address) for address, size in places], words


kernel = functools.cache(Kernel)


@contextlib.contextmanager
def on_arm(load=kernel):
    """`load` makes a variant's `Kernel`."""
    from lfattn.kernels.tvm.cpu import library

    require_tools()
    with (
        mock.patch.object(library, "host", lambda: "neon"),
        mock.patch.object(library, "_load", lambda variant, level: load(variant)),
        mock.patch.object(library, "_loaded", {}),
    ):
        yield
