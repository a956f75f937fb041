"""Work that is done once, such as importing a compiler, and that must not be left half done."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")
_lock = threading.RLock()
_THREAD = "lfattn-first-use"

if hasattr(os, "register_at_fork"):
    # A child would inherit the locks of the imports under way, and wait for them for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def shielded(work: Callable[[], _Result]) -> _Result:
    """`work()`, on a thread of its own, and one at a time. A fork waits for it.

    A Ctrl-C ends only the caller's wait. None of the caller's modes, hooks or transforms apply.
    """
    if threading.current_thread().name == _THREAD:
        return work()
    outcome: Future[_Result] = Future()

    def run() -> None:
        with _lock:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name=_THREAD, daemon=False).start()
    return outcome.result()
