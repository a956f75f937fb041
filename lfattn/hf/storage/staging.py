"""Writes files beside a folder's old contents, and swaps them in only once all are whole."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".lfattn-saving-"
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = re.compile(
    r"(?P<name>.+?)(-\d{5}-of-\d{5})?\.safetensors(\.index(?P<variant>.*)\.json)?"
)
_UNFINISHED = "A save into this folder was killed before it finished. Save the model again.\n"


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files are moved into `folder` if the block succeeds."""
    was_there = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder))
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
        _swap(scratch, folder)
    except BaseException:
        if not was_there and list(folder.iterdir()) == [scratch]:
            scratch = folder
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _swap(scratch: Path, folder: Path) -> None:
    """No config is readable while the weights change, so a kill can't leave a mix that loads."""
    new = [x.relative_to(scratch / "new") for x in (scratch / "new").rglob("*") if x.is_file()]
    configs = [name for name in new if name.name in _CONFIGS]
    # Left there, weights that were sharded another way would be loaded in place of the new ones.
    kinds = {_weights_kind(name) for name in new} - {None}
    stale = [Path(x.name) for x in folder.iterdir() if _weights_kind(Path(x.name)) in kinds]
    others = [name for name in dict.fromkeys([*new, *stale]) if name not in configs]
    for name in configs:
        (scratch / "unfinished" / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / "unfinished" / name).write_text(_UNFINISHED, encoding="utf-8")

    with contextlib.ExitStack() as undo:

        def move(source: Path, destination: Path) -> None:
            if source.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.replace(destination)
                undo.callback(destination.replace, source)

        for stage, names in (("unfinished", configs), ("new", others), ("new", configs)):
            for name in names:
                move(folder / name, scratch / f"before-{stage}" / name)
                move(scratch / stage / name, folder / name)
        undo.pop_all()


def _weights_kind(name: Path) -> str | None:
    """The same for one file of weights, for its shards, and for their index."""
    found = _WEIGHTS.fullmatch(str(name))
    return found and found["name"] + (found["variant"] or "")
