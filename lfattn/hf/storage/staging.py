"""Writes files into a hidden folder, and moves them into place only once all are whole.

From then on the save only goes forward, and anyone can finish it.
"""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

PREFIX = ".lfattn-saving-"
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(.*)\.json)?")
_UNFINISHED = "A save was killed while it moved files. lfattn.from_pretrained finishes it.\n"


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files are moved into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    recover(folder)
    scratch = Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder))
    with filelock.FileLock(scratch / "lock"):
        try:
            (scratch / "new").mkdir()
            yield scratch / "new"
            _prepare(scratch, folder)
            _finish(scratch, folder)
        except BaseException:
            _finish(scratch, folder)
            raise
    for left in folder.glob(f"{PREFIX}*"):  # ours, and any from 8d3167e, which took no lock
        if left == scratch or not (left / "lock").exists():
            shutil.rmtree(left, ignore_errors=True)


def recover(folder: Path) -> None:
    """Finishes the killed saves that were whole, and deletes the others."""
    for lock in folder.glob(f"{PREFIX}*/lock"):
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock, timeout=0):
            _finish(lock.parent, folder)


def finish_if_killed(folder: Path) -> None:
    configs = (folder / name for name in _CONFIGS)
    if any(x.is_file() and x.read_bytes() == _UNFINISHED.encode() for x in configs):
        recover(folder)


def _prepare(scratch: Path, folder: Path) -> None:
    new = _files(scratch / "new")
    # Left there, weights that were sharded another way would be loaded in place of the new ones.
    kinds = {_weights_kind(x) for x in new} - {None}
    stale = {x for x in (Path(x.name) for x in folder.iterdir()) if _weights_kind(x) in kinds}
    notes = {"unfinished": [x for x in new if x.name in _CONFIGS], "stale": stale - set(new)}
    for path in (scratch / kind / name for kind, names in notes.items() for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_UNFINISHED.encode())
    (scratch / "whole").touch()


def _finish(scratch: Path, folder: Path) -> None:
    """No config is readable while the weights change, so no mix loads. Any step may repeat."""
    if (scratch / "whole").exists():
        for kind in ("unfinished", "stale", "new"):
            for name in sorted(_files(scratch / kind), key=lambda x: x.name in _CONFIGS):
                if kind == "stale":
                    (folder / name).unlink(missing_ok=True)
                else:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / kind / name).replace(folder / name)
    shutil.rmtree(scratch, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    return [x.relative_to(folder) for x in folder.rglob("*") if x.is_file()]


def _weights_kind(name: Path) -> str | None:
    """The same for one file of weights, for its shards, and for their index."""
    found = _WEIGHTS.fullmatch(str(name))
    return found and found[1] + (found[2] or "")
