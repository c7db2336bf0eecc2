"""Has glibc keep freed memory for the next tensor, where it is too late for TensorFlow's pool."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# The second is the most that glibc allows.
_BYTES_KEPT, _LARGEST_BLOCK = 256 * 2**20, 32 * 2**20


@functools.cache
def keep_freed_memory() -> None:
    """Or a forward pass may fault in all its activations anew, which can double its time."""
    is_the_user_s = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_the_user_s:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _BYTES_KEPT)
        # A thread's arena is made of heaps of this size, and unmaps an empty one unless padded so.
        mallopt(_M_TOP_PAD, 2 * _LARGEST_BLOCK)
