"""The disk cache of built kernels.

A file's name holds a hash of all that went into it and a checksum of its content, so a stale or
damaged file is a miss. Files appear by an atomic rename, so processes need no lock.
"""

import contextlib
import errno
import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

Content = bytes | Callable[[Path], None]  # or a function that writes it to a file


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lfattn")
    # Unlike Path's, this `expanduser` doesn't raise for a user without a home.
    return Path(os.path.expanduser(_chosen() or default))  # noqa: PTH111


def stem(label: str, sources: Iterable[Path], *settings: object) -> str:
    """The name under which a kernel built from these files and settings is kept."""
    parts = [repr(settings).encode(), *(path.read_bytes() for path in sorted(sources))]
    return f"{label}-{_digest(b''.join(parts))}"


def find(stem: str, suffix: str) -> Path | None:
    with contextlib.suppress(OSError):
        _check_private()
        for path in sorted(folder().glob(f"{stem}.*{suffix}")):
            with contextlib.suppress(OSError):
                if path.name == f"{stem}.{_digest(path.read_bytes())}{suffix}":
                    return path
    return None


def save(stem: str, suffix: str, content: Content, into: Path) -> Path:
    into.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=into, prefix=".partial-") as staging:
        staged = Path(staging) / f"{stem}{suffix}"
        if isinstance(content, bytes):
            staged.write_bytes(content)
        else:
            content(staged)
        return staged.replace(into / f"{stem}.{_digest(staged.read_bytes())}{suffix}")


def try_save(stem: str, suffix: str, content: Content) -> None:
    try:
        _check_private()
        save(stem, suffix, content, folder())
    except OSError as error:
        warnings.warn(
            f"lfattn can't use its kernel cache in {folder()} ({error.strerror}), so each "
            "process builds its own kernels. Set LFATTN_CACHE_DIR to a folder of your own.",
            stacklevel=2,
        )


def _chosen() -> str:
    return os.environ.get("LFATTN_CACHE_DIR", "").strip()


def _check_private() -> None:
    """It holds code that will be run, so only a folder that the user named may be shared."""
    if _chosen() or not hasattr(os, "geteuid"):
        return
    if not folder().is_absolute():
        raise OSError(errno.ENOENT, "there is no home folder")
    with contextlib.suppress(FileNotFoundError):
        found = folder().stat()
        if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise OSError(errno.EACCES, "another user can write to it")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
