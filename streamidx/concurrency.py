"""A cached property that threads agree on, and a lock that survives a fork."""

import functools
import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Threads may compute the value at once, but all of them get the one that was stored first.

        From Python 3.12 on, the base class lets each replace the stored value, which frees arrays whose addresses a
        kernel holds. Before, it took one lock for all instances, which a forked child could inherit locked.
        """

        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


def create_fork_safe_lock() -> threading.Lock:
    """Return a lock that `os.fork` waits for, so that no child inherits it locked. It is never freed."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


__all__ = ["cached_property", "create_fork_safe_lock"]
