"""Whatever happens to the kernel cache, are the results right?"""

import signal
import stat

import pytest

from compile_tests.support.tools import output_of, run_python, start_python
from lfattn.kernels import cache

FIRST_CALL = """
    import sys, torch, warnings, lfattn
    hook = sys.excepthook
    x = torch.randn(1, 2, 50, 8)
    with lfattn.use_backend("tvm"), warnings.catch_warnings(record=True) as caught:
        out = lfattn.sliding_window(x, x, x, 100)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(x, x, x))
    assert sys.excepthook is hook
    warned = [x.message for x in caught if "lfattn" in str(x.message)]
    print("built" if "tvm" in sys.modules else "loaded", *warned)
"""


def first_call(folder, before="", **environment):
    return run_python(f"    {before}{FIRST_CALL}", LFATTN_CACHE_DIR=folder, **environment)


def test_built_without_a_c_compiler_then_cached_then_mended(tmp_path):
    def twice():
        return [first_call(tmp_path, PATH="", CC="", CXX="") for _ in range(2)]

    assert twice() == ["built", "loaded"]
    (saved,) = tmp_path.iterdir()
    assert saved.read_bytes()[:4] in (b"\x7fELF", b"\xcf\xfa\xed\xfe")  # machine code
    saved.write_bytes(saved.read_bytes()[:5000])
    assert twice() == ["built", "loaded"]


@pytest.mark.sweep
def test_processes_that_start_cold_together(tmp_path):
    processes = [start_python(FIRST_CALL, LFATTN_CACHE_DIR=tmp_path / "new") for _ in range(3)]
    assert {output_of(process) for process in processes} in ({"built"}, {"built", "loaded"})
    assert first_call(tmp_path / "new") == "loaded"
    assert all(path.suffix == ".o" for path in (tmp_path / "new").iterdir())


@pytest.mark.sweep
def test_a_process_killed_while_it_writes(tmp_path):
    die = """
    import os, pathlib
    write = pathlib.Path.write_bytes
    pathlib.Path.write_bytes = lambda path, x: (write(path, x[:999]), os.kill(os.getpid(), 9))
    """
    process = start_python(die + FIRST_CALL, LFATTN_CACHE_DIR=tmp_path)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert [path.stat().st_size for path in tmp_path.rglob("*.o")] == [999]
    assert [first_call(tmp_path), first_call(tmp_path)] == ["built", "loaded"]


@pytest.mark.sweep
def test_a_full_folder(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))"
    printed = first_call(tmp_path, limit, PYTHONDONTWRITEBYTECODE=1)
    assert printed.startswith("built lfattn can't use its kernel cache")
    assert not list(tmp_path.iterdir())


@pytest.mark.sweep
def test_a_read_only_folder_is_read_and_not_written(tmp_path):
    # root may write anywhere, so the refusal is made here.
    refuse = """import os
    def refuse(event, arguments):
        if event == "os.mkdir" and str(arguments[0]).startswith(os.environ["LFATTN_CACHE_DIR"]):
            raise OSError(30, "Read-only file system")
    __import__("sys").addaudithook(refuse)"""
    assert "(Read-only file system)" in first_call(tmp_path / "cache", refuse)
    first_call(tmp_path / "cache")
    assert first_call(tmp_path / "cache", refuse) == "loaded"


@pytest.mark.sweep
def test_a_folder_shared_by_different_cpus(tmp_path):
    plain = """from lfattn.kernels.tvm.cpu import library
    library.PROCESSORS["older"], library.host = library.PROCESSORS["baseline"], lambda: 'older'"""
    found = [first_call(tmp_path, before) for before in ("", plain, "", plain)]
    assert found == ["built", "built", "loaded", "loaded"]


def test_the_default_folder_is_private_or_unused(tmp_path, monkeypatch):
    monkeypatch.delenv("LFATTN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.try_save("kernel", ".o", b"code")
    assert stat.S_IMODE(cache.folder().stat().st_mode) == 0o700
    assert cache.find("kernel", ".o").read_bytes() == b"code"

    cache.folder().chmod(0o777)
    assert cache.find("kernel", ".o") is None
    with pytest.warns(UserWarning, match="another user can write to it"):
        cache.try_save("other", ".o", b"code")
    monkeypatch.setenv("LFATTN_CACHE_DIR", str(cache.folder()))  # now it is the user's choice
    assert cache.find("kernel", ".o")
    assert cache.find("other", ".o") is None
