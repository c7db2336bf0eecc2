"""Reads small batches many at a time, because fetching one costs more than a small step."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_perfkit.data import read_ahead
from keras_perfkit.data.passes import Passes, untuned
from keras_perfkit.data.stages import Stage, read_stages
from keras_perfkit.data.table_rows import TableRows
from keras_perfkit.engine.run import Run
from keras_perfkit.feeding.arrays import Arrays
from keras_perfkit.feeding.small_feed import SmallFeed
from keras_perfkit.fusion.cursors import CursorData, Rows, Stack, StackCursor
from keras_perfkit.internals.keras_loops import epoch_data
from keras_perfkit.internals.tf_data import quick_fetcher

# At most four are held: one in use, one prefetched, and one being made, with its parts.
STACK_BYTES = 16 * 2**20
# Copying a larger batch into a stack costs about as much as fetching it alone.
_LARGEST_BATCH_BYTES = 512 * 2**10
# Data that is in memory arrives at once, so a longer stack saves calls and delays nothing.
_CHUNKS_FROM_MEMORY = 4
_READABLE: tuple[Any, ...] = (tf.data.Dataset, SmallFeed)
_KEEP_THE_SHORT_BATCH_LAST = {"cache", "prefetch", "with_options", "take", "skip", "shard"}


def stacked(run: Run, steps: int) -> CursorData | None:
    """The data of a running `fit`, `evaluate` or `predict`; None if it must be fetched in turn."""
    epoch_iterator = run.epoch_iterator
    dataset = epoch_data(epoch_iterator)
    if not isinstance(dataset, _READABLE):
        return None
    specs = tf.nest.flatten(dataset.element_spec)
    arrays = Arrays.of(epoch_iterator)
    table = None if arrays else TableRows.of(dataset)
    # Only a table tells how long its strings are.
    if not all(_can_stack(spec, may_be_text=bool(table)) for spec in specs):
        return None
    stages = [] if arrays else read_stages(dataset, sees_originals=True)
    # tf.data can only batch on the host.
    if read_ahead.would_show(stages) or any(stage.kind == "copy_to_device" for stage in stages):
        return None
    batcher = next((s for s in reversed(stages) if s.batch_sizes), None)
    is_static = all(spec.shape.is_fully_defined() for spec in specs)
    if not (arrays or is_static or batcher):
        return None
    size = arrays.batch_size if arrays else max(batcher.batch_sizes) if batcher else 1
    batch_bytes = sum(math.prod(n or size for n in spec.shape) * spec.dtype.size for spec in specs)
    batch_bytes = size * table.most_bytes_in_a_row if table else batch_bytes
    if batch_bytes > _LARGEST_BATCH_BYTES:
        return None
    if (arrays or _is_served_from_cache(stages)) and (epoch_iterator.num_batches or 0) >= 8 * steps:
        steps *= _CHUNKS_FROM_MEMORY
    length = min(steps, STACK_BYTES // max(batch_bytes, 1))
    # A short epoch should not wait for batches of the next ones.
    at_once = min(length, epoch_iterator.num_batches or length)

    def data_of(start_pass: Callable[[], Iterator[Stack]]) -> CursorData:
        spec = dataset.element_spec
        return CursorData(lambda: StackCursor(start_pass(), spec), spec)

    if arrays:
        arrays.secure_from(run.plain_callbacks)
        return data_of(lambda: _gather(arrays, length))
    # Each pass would take longer to start a `map` that gathers the rows, than to gather them.
    source = table.numbers.with_options(dataset.options()) if table else dataset
    if is_static:
        groups, unpack = source.batch(at_once), _of_static_batches
    elif batcher and _gives_even_batches(batcher):
        groups, unpack = source.rebatch(at_once * size), _of_samples
    else:
        sized = source.map(_with_sizes, synchronous=True)
        groups, unpack = sized.padded_batch(at_once), _of_padded_batches
    groups = groups.prefetch(1)
    passes = Passes(groups) if any(stage.ops for stage in stages) else untuned(groups)

    def in_groups() -> Iterator[Stack]:
        stacks = (unpack(group, size, length) for group in passes)
        return (_of_rows(table, numbers) for numbers in stacks) if table else stacks

    if not read_ahead.may_fail(stages):
        return data_of(in_groups)
    singly = _SingleReader(dataset.prefetch(at_once), at_once, size, length)
    if read_ahead.may_fail(stages, once_cached=True):
        return data_of(singly.start_pass)
    return data_of(lambda: in_groups() if singly.has_read_all else singly.start_pass())


class _SingleReader:
    """Takes the batches one by one, because an error makes tf.data drop a whole group."""

    def __init__(self, dataset: Any, at_once: int, size: int, length: int) -> None:
        self.has_read_all = False
        self._passes, self._batches = Passes(dataset), int(dataset.cardinality())
        self._at_once, self._size, self._length = at_once, size, length

    def start_pass(self) -> Iterator[Stack]:
        return self._stacks(iter(self._passes))

    def _stacks(self, source: Any) -> Iterator[Stack]:
        read, is_at_end = 0, False
        while not is_at_end:
            batches: list[list[Any]] = []
            failure = None
            fetch = quick_fetcher(source.iterator)
            try:
                for _ in range(self._at_once):
                    batches.append(fetch())
            except tf.errors.OutOfRangeError:
                is_at_end = True
            except tf.errors.OpError as error:
                failure = error
            del fetch  # It holds the iterator, which only `source` may.
            read += len(batches)
            self.has_read_all |= is_at_end or read == self._batches
            if batches:
                yield _of_single_batches(batches, self._size, self._length)
            if failure:
                raise failure


def _can_stack(spec: Any, may_be_text: bool) -> bool:
    if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
        return False
    is_number = spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_bool
    suits = is_number or (may_be_text and spec.dtype == tf.string)
    return bool(suits and (spec.shape.rank == 0 or spec.shape[1:].is_fully_defined()))


def _is_served_from_cache(stages: list[Stage]) -> bool:
    caches = (stage for stage in stages if stage.kind == "cache")
    return any(all(not later.ops for later in cache.downstream()) for cache in caches)


def _gives_even_batches(batcher: Stage) -> bool:
    """To the pipeline's end, and but for the last."""
    if batcher.kind == "padded_batch" or len(batcher.batch_sizes) > 1:
        return False
    return {stage.kind for stage in batcher.downstream()} <= _KEEP_THE_SHORT_BATCH_LAST


def _runs(samples: int, size: int, leaves: int) -> list[tuple[int, Rows]]:
    full, rest = divmod(samples, size)
    runs = [(full, size), (1, rest)]
    return [(count, (rows,) * leaves) for count, rows in runs if count and rows]


def _gather(arrays: Arrays, length: int) -> Iterator[Stack]:
    size = arrays.batch_size
    for piece in arrays.pieces(length * size):
        rows = len(piece[0])
        if missing := length * size - rows:
            piece = [np.concatenate([p, np.zeros((missing, *p.shape[1:]), p.dtype)]) for p in piece]
        # In the order of TensorFlow's structures, which is not always that of Keras's.
        tensors = list(map(tf.constant, tf.nest.flatten(arrays.packed(piece))))
        yield Stack(tensors, _runs(rows, size, len(tensors)), length)


def _of_rows(table: TableRows, numbers: Stack) -> Stack:
    runs = [(count, rows * len(table.columns)) for count, rows in numbers.runs]
    return Stack(table.gather(*numbers.tensors), runs, numbers.length)


def _of_static_batches(group: Any, size: int, length: int) -> Stack:
    tensors = tf.nest.flatten(group)
    runs: list[tuple[int, Rows]] = [(len(tensors[0]), (None,) * len(tensors))]
    return Stack(_padded(tensors, length), runs, length)


def _of_samples(group: Any, size: int, length: int) -> Stack:
    tensors = tf.nest.flatten(group)
    runs = _runs(len(tensors[0]), size, len(tensors))
    return Stack(_padded(tensors, length * size), runs, length)


def _of_single_batches(batches: list[list[Any]], size: int, length: int) -> Stack:
    tensors: list[Any] = []
    rows: list[list[Any]] = []
    for parts in zip(*batches, strict=True):
        if not parts[0].shape.rank:
            tensors += _padded([tf.stack(parts)], length)
            rows.append([None] * len(parts))
            continue
        sizes = list(map(len, parts))
        most = max(size, *sizes)
        even = [
            p if n == most else _padded([p], most)[0] for p, n in zip(parts, sizes, strict=True)
        ]
        tensors += _padded([tf.concat(even, axis=0)], length * most)
        rows.append(sizes)
    runs = [(len(list(run)), each) for each, run in itertools.groupby(zip(*rows, strict=True))]
    return Stack(tensors, runs, length)


def _with_sizes(*parts: Any) -> tuple[tuple[Any, ...], Any]:
    leaves = tuple(tf.nest.flatten(parts))
    return leaves, tf.stack([tf.shape(leaf)[0] if leaf.shape.rank else -1 for leaf in leaves])


def _of_padded_batches(group: Any, size: int, length: int) -> Stack:
    tensors, sizes = group
    runs = [
        (len(list(run)), tuple(None if each < 0 else each for each in rows))
        for rows, run in itertools.groupby(sizes.numpy().tolist())
    ]
    return Stack(_padded(list(tensors), length), runs, length)


def _padded(tensors: list[Any], length: int) -> list[Any]:
    missing = length - len(tensors[0])
    if not missing:
        return tensors
    return [tf.concat([t, tf.zeros([missing, *t.shape[1:]], t.dtype)], axis=0) for t in tensors]
