"""Times the user's own code in a `PyDataset` or a generator, on the thread that runs it.

A trace cannot: there, a batch's time also holds TensorFlow's waits for the GIL.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

from keras_perfkit import _compat
from keras_perfkit.training.overriding import overriding


class LoaderTimer:
    """Keeps running totals. They stay 0 for other data, and for a `PyDataset` with workers."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.batches = 0

    def timing(self, epoch_iterator: Any) -> AbstractContextManager[None]:
        adapter = epoch_iterator.data_adapter
        starters = _compat.python_pass_starters(adapter).items()
        return overriding(
            adapter, **{name: functools.partial(self._timed, start) for name, start in starters}
        )

    def _timed(self, start_pass: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        started_at = perf_counter()
        for batch in start_pass():
            self.seconds += perf_counter() - started_at
            self.batches += 1
            yield batch
            started_at = perf_counter()
