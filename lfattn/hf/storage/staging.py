"""Writes files into a hidden folder, and moves them into place once all are whole.

One save at a time moves its files, and meanwhile no config is readable, so no mix ever loads.
Its turn is a file that it alone has created, since some file systems have no locks.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".lfattn-saving-"
_TURN = f"{PREFIX}turn"  # holds the name of the hidden folder whose files are moving
# Seconds after which a save counts as killed, while it moves its files or writes them.
_LONGEST_TURN, _LONGEST_PAUSE = 60, 3600
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(.*)\.json)?")
# In place of a config, followed by the name of the hidden folder.
_UNFINISHED = b"A save was killed while it moved files. lfattn.from_pretrained finishes it from "


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files are moved into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder))
    try:
        (new := scratch / "new").mkdir()
        yield new
        names = [str(x.relative_to(new)) for x in new.rglob("*") if x.is_file()]
        for path in filter(Path.is_file, (folder / name for name in names)):
            path.open("ab").close()  # a rename would replace a file that is read-only
            with contextlib.suppress(OSError):  # some file systems have no modes
                shutil.copymode(path, new / path.relative_to(folder))
        (scratch / "names").write_text(json.dumps(names), encoding="utf-8")
        _take_turn(scratch)
        (scratch / "names").touch()  # a file that is newer than this is not ours to replace
        _move(scratch)
    finally:
        if _mover(folder) == scratch:  # after Ctrl-C
            _move(scratch)
        shutil.rmtree(scratch, ignore_errors=True)
    _remove_abandoned(folder)


def finish_if_killed(path: str | os.PathLike[str], subfolder: str | None) -> None:
    """Or waits for the save, if it may be alive."""
    folder = Path(path, subfolder or "")
    if not _is_unfinished(folder):
        return
    awaited = {folder / name: _awaited(folder / name) for name in _CONFIGS}
    for saved in (folder, folder.resolve().parent):  # a named adapter is saved with its parent
        _wait_for_turn(saved)
    for config, hidden in awaited.items():
        if hidden and hidden == _awaited(config):
            raise OSError(f"A save into {folder} was killed, {_remedy(folder, hidden)}")


def _remedy(folder: Path, hidden: str) -> str:
    for scratch in (folder / hidden, folder.resolve().parent / hidden):
        if (scratch / "names").exists():
            old = " ".join(sorted(str(x) for x in _replaced(scratch) if x.exists()))
            return (
                "and can't be finished, since some files there are newer than it. Save again. Or, "
                f"if they were only copied, delete {old} and then move the files in "
                f"{scratch / 'new'} to {scratch.parent}."
            )
    return f"and its hidden folder {hidden} is missing. Save again, or copy that folder too."


def _take_turn(scratch: Path) -> None:
    while True:
        _wait_for_turn(scratch.parent)
        with contextlib.suppress(FileExistsError), (scratch.parent / _TURN).open("x") as turn:
            turn.write(scratch.name)
            return


def _wait_for_turn(folder: Path) -> None:
    """Of those who wait for a killed save, one creates a claim and ends its turn."""
    turn = folder / _TURN
    while turn.exists():
        with contextlib.suppress(FileNotFoundError, FileExistsError):  # another was quicker
            start = turn.stat().st_mtime
            if turns := int(abs(_now(folder) - start) / _LONGEST_TURN):
                # A claimant may be killed too, so each further turn's time has a claim of its own.
                (claim := folder / f"{_TURN}-{start}-{turns}").touch(exist_ok=False)
                if turn.stat().st_mtime == start:
                    turn.touch()
                    _end_killed_save(folder)
                claim.unlink()
        time.sleep(0.02)


def _end_killed_save(folder: Path) -> None:
    """It is finished only if it had begun to move its files, and nothing was written since."""
    killed = _mover(folder)
    if killed is not None and _is_unfinished(folder):
        targets = (x for x in _replaced(killed) if x.exists() and not _awaited(x))
        if all(x.stat().st_mtime <= (killed / "names").stat().st_mtime for x in targets):
            _move(killed)
            return
    (folder / _TURN).unlink()


def _now(folder: Path) -> float:
    """By the clock of its file server, which may differ from ours."""
    with tempfile.TemporaryFile(prefix=PREFIX, dir=folder) as file:
        return os.fstat(file.fileno()).st_mtime


def _move(scratch: Path) -> None:
    """Ends the turn. It may be run again from the start, after any step."""
    folder, new = scratch.parent, scratch / "new"
    left = [name for name in _names(scratch) if (new / name).exists()]
    configs = [name for name in left if Path(name).name in _CONFIGS]
    for name in left:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in configs:
        (scratch / "placeholder").write_bytes(_UNFINISHED + scratch.name.encode())
        (scratch / "placeholder").replace(folder / name)
    for path in _replaced(scratch) - {folder / name for name in left}:
        path.unlink()
    for name in sorted(left, key=configs.__contains__):
        (new / name).replace(folder / name)
    (folder / _TURN).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def _replaced(scratch: Path) -> set[Path]:
    """Also weights that were sharded another way, which would be loaded in place of the new."""
    folder, names = scratch.parent, _names(scratch)
    kinds = set(map(_weights_kind, names)) - {None}
    stale = {x for x in folder.iterdir() if _weights_kind(x.name) in kinds and x.name not in names}
    return stale | {folder / name for name in names if (scratch / "new" / name).exists()}


def _remove_abandoned(folder: Path) -> None:
    for left in folder.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):  # a live one changes as we look
            latest = max(x.stat().st_mtime for x in (left, *left.rglob("*")))
            if _now(folder) - latest > _LONGEST_PAUSE:
                shutil.rmtree(left) if left.is_dir() else left.unlink()


def _mover(folder: Path) -> Path | None:
    with contextlib.suppress(FileNotFoundError):
        name = (folder / _TURN).read_text()
        return next((x for x in folder.glob(f"{PREFIX}*") if x.name == name), None)
    return None


def _names(scratch: Path) -> list[str]:
    """Those that lie within it, since a folder that was fetched may hold any list."""
    names = json.loads((scratch / "names").read_bytes())
    return [x for x in names if not Path(x).is_absolute() and ".." not in Path(x).parts]


def _is_unfinished(folder: Path) -> bool:
    """PEFT saves each adapter but the default one into a folder of its own."""
    places = (folder, *folder.glob("[!.]*"))
    return any(_awaited(place / name) for place in places for name in _CONFIGS)


def _awaited(path: Path) -> str | None:
    """The hidden folder that has the real file, if this is a placeholder."""
    with contextlib.suppress(OSError):
        if path.name in _CONFIGS and (content := path.read_bytes()).startswith(_UNFINISHED):
            return content.removeprefix(_UNFINISHED).decode()
    return None


def _weights_kind(name: str) -> str | None:
    """The same for one file of weights, for its shards, and for their index."""
    found = _WEIGHTS.fullmatch(name)
    return found and found[1] + (found[2] or "")
