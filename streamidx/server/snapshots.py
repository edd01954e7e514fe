"""Follows an index's commits."""

import logging
import threading
import time

from streamidx.errors import StreamidxError
from streamidx.index import Index

log = logging.getLogger(__name__)

# Seconds. A check reads the manifest, which is too slow for every request.
_REFRESH_INTERVAL = 0.25


class SnapshotManager:
    """A request keeps the snapshot that it acquired, whose files are unmapped when the last such request ends."""

    def __init__(self, index: Index) -> None:
        self._index, self._lock = index, threading.Lock()
        self._next_refresh, self._last_error = 0.0, ""

    def acquire_snapshot(self) -> Index:
        with self._lock:
            if time.monotonic() >= self._next_refresh:
                self._refresh_snapshot()
                self._next_refresh = time.monotonic() + _REFRESH_INTERVAL
            return self._index

    def _refresh_snapshot(self) -> None:
        try:
            self._index, self._last_error = self._index.reopen(), ""
        except (StreamidxError, OSError) as error:  # such as while the directory is being replaced
            if str(error) != self._last_error:
                log.warning("Serving the previous snapshot: %s", error)
            self._last_error = str(error)
