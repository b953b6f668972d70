"""Locks that outlive a step. A forked child has none of the threads that may have held them."""

import os
import threading
import weakref
from typing import Any

_locks = weakref.WeakSet[Any]()


def new_lock() -> "threading.RLock":
    _locks.add(lock := threading.RLock())
    return lock


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as `logging` does


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)
