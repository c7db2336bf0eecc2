"""Tells from the file system's records whether files may have changed."""

import os
import time
from collections.abc import Iterable

# None where it proves nothing: for a file that is missing, remote, or just written.
Stamp = tuple[int, ...] | None

# A file system may give two writes within this time the same stamp.
_SECONDS_TO_SETTLE = 2.0


def stamps_of(paths: Iterable[bytes]) -> list[Stamp]:
    settled_at = time.time() - _SECONDS_TO_SETTLE
    return [_stamp(path, settled_at) for path in paths]


def are_local(paths: Iterable[bytes]) -> bool:
    return all(map(os.path.isfile, paths))


def _stamp(path: bytes, settled_at: float) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamp if max(status.st_mtime, status.st_ctime) < settled_at else None
