"""Tells steady growth of process memory from noise and from single jumps."""

import functools
from collections import deque
from dataclasses import replace
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

from keras_perfkit.records.memory import MemoryGrowth, MemoryRecord

_BLOCKS = 5
_LEAST_GROWTH_BYTES = 32 * 2**20
# Each block must rise by this share of the average rise: a jump or a levelling-off does not.
_LEAST_EVENNESS = 0.4


class _Block(NamedTuple):
    """The middle of some readings, and the lowest of them."""

    step: float
    reading: float
    seconds: float
    process_bytes: float


class GrowthDetector:
    """Looks at the last 10 readings, and at ever coarser views for leaks too slow to show there.

    A view holds the lowest reading of each of five blocks, which ignores passing peaks. Its blocks
    are twice as long as those of the view before. `unit` is what lies between readings, if that is
    an "epoch" or a "call".
    """

    def __init__(self, unit: str | None = None) -> None:
        self._unit, self._readings = unit, 0
        self._views: list[deque[_Block]] = []
        self._unpaired: list[_Block | None] = []

    def add(self, record: MemoryRecord) -> MemoryGrowth | None:
        self._readings += 1
        block = _Block(record.step, self._readings, record.seconds, record.process_bytes)
        for level in range(len(self._views) + 1):
            if level == len(self._views):
                self._views.append(deque(maxlen=_BLOCKS))
                self._unpaired.append(None)
            earlier = self._unpaired[level]
            self._unpaired[level] = block if earlier is None else None
            if earlier is None:
                return None
            step, reading, seconds, _ = ((a + b) / 2 for a, b in zip(earlier, block, strict=True))
            block = _Block(step, reading, seconds, min(earlier.process_bytes, block.process_bytes))
            self._views[level].append(block)
            if growth := self._steady_growth(self._views[level], record):
                return growth
        return None

    def _steady_growth(self, view: deque[_Block], latest: MemoryRecord) -> MemoryGrowth | None:
        steps, readings, seconds, grown = (b - a for a, b in zip(view[0], view[-1], strict=True))
        if len(view) < _BLOCKS or grown < _LEAST_GROWTH_BYTES or not steps:
            return None
        rises = [later.process_bytes - earlier.process_bytes for earlier, later in pairwise(view)]
        if min(rises) < _LEAST_EVENNESS * grown / len(rises):
            return None
        views_left = latest.bytes_until_limit / grown
        return MemoryGrowth(
            first_step=int(view[0].step),
            last_step=latest.step,
            bytes_per_step=grown / steps,
            steps_until_limit=int(views_left * steps),
            seconds_until_limit=views_left * seconds,
            unit=self._unit,
            bytes_per_unit=grown / readings if self._unit else None,
        )


class LoopGrowth:
    """Follows memory from one `fit` to the next, whatever their models, by call and by epoch.

    Attributes:
        growth: The growth that was last named, for as long as it goes on.
    """

    def __init__(self) -> None:
        self.growth: MemoryGrowth | None = None
        self._by_call, self._by_epoch = GrowthDetector("call"), GrowthDetector("epoch")
        self._has_found = False
        self._steps = self._bytes_after_call = self._bytes_after_epoch = 0
        self._epochs = self._rise_in_call = self._rise_by_epoch = self._bytes_of_calls = 0

    def add_epoch(self, record: MemoryRecord, steps: int) -> MemoryGrowth | None:
        """`steps` are those of this call so far. Gives growth that began in an earlier call."""
        rise = record.process_bytes - self._bytes_after_epoch
        self._bytes_after_epoch = record.process_bytes
        if self._epochs:
            self._rise_in_call += rise
        else:
            # What a first epoch adds beyond the others is the call's: a new model, or its graph.
            self._bytes_of_calls += max(rise - self._rise_by_epoch, 0)
        self._epochs += 1
        by_epochs = replace(record, process_bytes=record.process_bytes - self._bytes_of_calls)
        growth = self._by_epoch.add(_placed(by_epochs, self._steps + steps))
        return self._once(growth) if growth and growth.first_step < self._steps else None

    def add_call(self, record: MemoryRecord, steps: int) -> MemoryGrowth | None:
        rise = record.process_bytes - self._bytes_after_call
        self._bytes_after_call = record.process_bytes
        if self.growth and rise < _LEAST_EVENNESS * _rise_of_a_call(self.growth, steps):
            self.growth = None
        self._rise_by_epoch = max(self._rise_in_call, 0) // max(self._epochs - 1, 1)
        self._steps += steps
        self._epochs = self._rise_in_call = 0
        return self._once(self._by_call.add(_placed(record, self._steps)))

    def _once(self, growth: MemoryGrowth | None) -> MemoryGrowth | None:
        if self._has_found or not growth:
            return None
        self._has_found = True
        return growth


def _placed(record: MemoryRecord, step: int) -> MemoryRecord:
    """Each call counts its own steps and seconds from 0."""
    return replace(record, step=step, seconds=perf_counter())


def _rise_of_a_call(growth: MemoryGrowth, steps: int) -> float:
    return (growth.bytes_per_unit or 0) if growth.unit == "call" else growth.bytes_per_step * steps


@functools.lru_cache(16)
def growth_of_loop(log_dir: str) -> LoopGrowth:
    return LoopGrowth()


def growth_message(growth: MemoryGrowth) -> str:
    causes = (
        "If each call builds a model, call `keras.backend.clear_session()` between them"
        if growth.unit == "call"
        else "A `cache` or `shuffle` buffer that is filling will level off"
    )
    return (
        f"Process memory grows steadily: {growth.describe()}. {causes}; otherwise look for "
        "objects that a callback or a generator keeps."
    )
