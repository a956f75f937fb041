"""Runs a step in a process of its own, so that neither a hang nor a GPU fault takes the rest."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from devtools.gpu_check.ledger import FAILED, News, Outcome


def news_of(step: Callable[..., None], *arguments: object, seconds: float) -> Iterator[News]:
    """Yields what `step(tell, *arguments)` tells. After `seconds`, ends it and all it started."""
    deadline = time.monotonic() + seconds
    if seconds <= 0:
        return
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_lead, args=(step, sender, arguments))
    process.start()
    sender.close()
    assert process.pid is not None
    try:
        while (left := deadline - time.monotonic()) > 0 and receiver.poll(left):
            if (news := receiver.recv()) is None:
                return
            yield news
    except EOFError:
        yield Outcome(step.__name__, FAILED, "Its process ended early.")
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have made its group yet
        process.join()


def _lead(step: Callable[..., None], sender: Connection, arguments: Sequence[object]) -> None:
    os.setpgid(0, 0)
    step(sender.send, *arguments)
    sender.send(None)
