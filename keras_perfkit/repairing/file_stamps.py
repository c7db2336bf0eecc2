"""Tells from the file system's records whether files may have changed."""

import os
import stat
import time
from collections.abc import Iterable, Iterator

# None where it proves nothing: for a file that is missing, remote, or just written.
Stamp = tuple[int, ...] | None

# A file system may give two writes within this time the same stamp.
_SECONDS_TO_SETTLE = 2.0
# A mounted bucket can take longer to describe its files in turn than tf.data takes to read them.
_SECONDS_OF_GRACE, _SECONDS_FOR_A_FILE = 0.5, 2e-4


def stamps_of(paths: Iterable[bytes]) -> list[Stamp]:
    settled_at = time.time() - _SECONDS_TO_SETTLE
    return [
        (each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
        if each and max(each.st_mtime, each.st_ctime) < settled_at
        else None
        for each in _records(paths)
    ]


def are_local(paths: Iterable[bytes]) -> bool:
    return all(_records(paths))


def _records(paths: Iterable[bytes]) -> Iterator[os.stat_result | None]:
    """None for all that are left once the file system has proved slow."""
    deadline, is_slow = time.monotonic() + _SECONDS_OF_GRACE, False
    for path in paths:
        deadline += _SECONDS_FOR_A_FILE
        is_slow = is_slow or time.monotonic() > deadline
        yield None if is_slow else _record(path)


def _record(path: bytes) -> os.stat_result | None:
    try:
        record = os.stat(path)
    except (OSError, ValueError):
        return None
    return record if stat.S_ISREG(record.st_mode) else None
