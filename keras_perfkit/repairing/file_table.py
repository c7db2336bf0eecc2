"""Holds what a pure map makes of a fixed list of files, in a table that fills as they are read.

The pipeline then moves row numbers, and once the table is full it does nothing for each file.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_perfkit.data.passes import untuned
from keras_perfkit.data.stages import Stage, describe_as, portable_stages
from keras_perfkit.data.table_rows import TRANSPARENT
from keras_perfkit.internals.tf_subgraphs import Subgraphs
from keras_perfkit.repairing.file_stamps import Stamp, are_local, stamps_of
from keras_perfkit.repairing.rebuilding import (
    after_all_effects,
    can_rebuild,
    either,
    inlined,
    mapped,
    rebuilt,
    specs_of,
)
from keras_perfkit.repairing.tables import ORDERING, gives_the_same_each_time
from keras_perfkit.system.memory_budget import Holder, room_bytes

# Those for which TensorFlow can reserve memory without writing to it.
_DTYPES = (tf.bool, tf.uint8, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64)


class FileTable(Holder):
    """`function` makes a row of each row of `inputs`, for which it reads that row of `paths`.

    Attributes:
        is_full: Whether the present pass began with every row there, and no file changed.
    """

    def __init__(self, function: Any, inputs: list[Any], paths: np.ndarray) -> None:
        super().__init__()
        self._function, self._inputs, self._paths = function, inputs, paths
        self._stamps: list[Stamp] = [None] * paths.size
        rows, empty = len(paths), tf.raw_ops.Empty
        self._columns = [
            tf.Variable(empty(shape=[rows, *each.shape], dtype=each.dtype), trainable=False)
            for each in function.outputs
        ]
        self._is_filled = tf.Variable(tf.zeros(rows, tf.bool), trainable=False)
        self._has_been_filled = np.zeros(rows, bool)
        self._row_bytes = _bytes_in(function.outputs)
        self.end_pass()

    def begin_pass(self) -> None:
        """Stamps are taken before the files are read, so that no change can fall between."""
        self.end_pass()
        before, self._stamps = self._stamps, stamps_of(self._paths.ravel())
        pairs = zip(self._stamps, before, strict=True)
        is_same = [now is not None and now == then for now, then in pairs]
        changed = np.flatnonzero(~np.reshape(is_same, self._paths.shape).all(axis=1))
        with tf.device("CPU:0"):
            _write(self._is_filled, changed, False)
        self.is_full = bool(self._is_filled.numpy().all())

    def end_pass(self) -> None:
        self.is_full = False
        self._has_been_filled |= self._is_filled.numpy()
        self.bytes_held = int(self._has_been_filled.sum()) * self._row_bytes
        self.bytes_promised = len(self._paths) * self._row_bytes - self.bytes_held

    def filling(self, numbers: Any, parallel_calls: Any) -> Any:
        """The same numbers, each once its row is there. A bad file raises in its place."""

        def store(row: Any) -> list[Any]:
            outputs = inlined(self._function, [tf.gather(each, row) for each in self._inputs])
            for column, each in zip(self._columns, outputs, strict=True):
                _write(column, row, each)
            with after_all_effects():
                _write(self._is_filled, row, True)
            return [row]

        def fill(row: Any) -> list[Any]:
            return either(tf.gather(self._is_filled, row), lambda: [row], lambda: store(row))

        return mapped(numbers, fill, numbers.element_spec, parallel_calls)

    def elements(self, numbers: Any, spec: Any) -> Any:
        """`numbers` may have been batched."""
        return mapped(numbers, lambda rows: [tf.gather(x, rows) for x in self._columns], spec)


class TwinForEachPass(tf.data.Dataset):
    """`filling`, or the same without its filling stage, which is quicker to start and to read.

    Only for passes that are read to their end: one that went on later would miss a change.
    """

    def __init__(self, table: FileTable, filling: Any, when_full: Any) -> None:
        self._table, self._filling, self._when_full = table, filling, when_full
        super().__init__(tf.data.experimental.to_variant(filling))
        describe_as(self, portable_stages(filling))

    @property
    def element_spec(self) -> Any:
        return self._filling.element_spec

    def _inputs(self) -> list[Any]:
        return [self._filling]

    def __iter__(self) -> Any:
        return iter(self._when_full if self._table.is_full else self._filling)

    def prefetch(self, buffer_size: int) -> "TwinForEachPass":
        twins = (each.prefetch(buffer_size) for each in (self._filling, self._when_full))
        return TwinForEachPass(self._table, *twins)


def file_table_for(function: Any, before: Stage, rows_read: float) -> tuple[FileTable, Any] | None:
    """With the numbers of its rows, in the order of `before`.

    None unless that only orders a list of local files, whose results have one shape and fit.
    """
    source, ordering = before, list[Stage]()
    while not gives_the_same_each_time(source):
        if source.kind not in ORDERING | TRANSPARENT or not can_rebuild(source):
            return None
        ordering.insert(0, source)
        (source,) = source.inputs
    rows, tensors = int(source.dataset.cardinality()), [*specs_of(function), *function.outputs]
    if not all(each.shape.is_fully_defined() and each.dtype != tf.variant for each in tensors):
        return None
    fits = 0 < rows * _bytes_in(tensors) <= room_bytes() // 2
    if not (fits and rows <= rows_read and all(x.dtype in _DTYPES for x in function.outputs)):
        return None
    if not (listed := _inputs_and_paths(function, source.dataset, rows)):
        return None
    *inputs, paths = listed
    table, numbers = FileTable(function, inputs, paths.numpy()), tf.data.Dataset.range(rows)
    for stage in ordering:
        numbers = rebuilt(stage, [numbers])
    return table, numbers.with_options(before.dataset.options())


def _inputs_and_paths(function: Any, source: Any, rows: int) -> list[Any]:
    """Empty if it reads no file, one that has no stamp, or one whose name is in another."""
    graph, subgraphs = function.graph, Subgraphs(function.graph)
    names = [op.inputs[0].name for op in graph.get_operations() if op.type == "ReadFile"]
    if not names or any(node.op == "ReadFile" for node in subgraphs.nodes_for(names)):
        return []

    def with_paths(*inputs: Any) -> list[Any]:
        given = dict(zip((each.name for each in graph.inputs), inputs, strict=False))
        return [*inputs, tf.stack(subgraphs.run(given, names))]

    spec = (*specs_of(function), tf.TensorSpec([len(names)], tf.string))
    try:
        listed = list(next(iter(untuned(mapped(source, with_paths, spec).batch(rows)))))
    except tf.errors.OpError:
        return []  # It comes again from the pipeline, at its step.
    return listed if are_local(listed[-1].numpy().ravel()) else []


def _bytes_in(tensors: list[Any]) -> int:
    return sum(math.prod(each.shape) * each.dtype.size for each in tensors)


def _write(variable: Any, rows: Any, values: Any) -> Any:
    return tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)
