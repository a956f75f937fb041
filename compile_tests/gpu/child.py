"""Runs a step in a process of its own, so that neither a hang nor a GPU fault takes the rest."""

import contextlib
import multiprocessing
import os
import signal
import time

from compile_tests.gpu.ledger import FAILED, Outcome


def news_of(step, *arguments, seconds):
    """Yields what `step(tell, *arguments)` tells. After `seconds`, ends it and all it started."""
    deadline = time.monotonic() + seconds
    if seconds <= 0:
        return
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_lead, args=(step, sender, arguments))
    process.start()
    sender.close()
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


def _lead(step, sender, arguments):
    os.setpgid(0, 0)
    step(sender.send, *arguments)
    sender.send(None)
