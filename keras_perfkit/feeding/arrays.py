"""The arrays of one `fit`, `evaluate` or `predict`, read by rows as Keras's pipeline reads them."""

import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_perfkit.data.passes import untuned
from keras_perfkit.data.python_sources import called
from keras_perfkit.feeding.orders import order_of
from keras_perfkit.feeding.reach import may_change
from keras_perfkit.feeding.sizes import dtype_in_keras, is_dense, is_large
from keras_perfkit.internals.keras_loops import array_slicing, is_array_adapter
from keras_perfkit.internals.lookup import private

_KEPT = "keras_perfkit_arrays"
# Each piece that Python hands to tf.data has a fixed cost, and about three are held at a time.
_PIECE_BYTES = 2 * 2**20
_ALIGNMENT = 64


class Arrays:
    """Floats get Keras's dtype as they are read."""

    def __init__(self, adapter: Any, structure: Any, leaves: list[np.ndarray]) -> None:
        self._structure, self._leaves = structure, leaves
        self._dtypes = [dtype_in_keras(each) for each in leaves]
        self.rows, self.batch_size = len(leaves[0]), int(adapter.batch_size)
        self.nbytes = sum(each.nbytes for each in leaves)
        self.order = order_of(adapter, self.rows)
        self._is_secured = False

    @classmethod
    def of(cls, epoch_iterator: Any) -> "Arrays | None":
        """None unless its data is dense numbers, all for this process."""
        adapter = epoch_iterator.data_adapter
        if not is_array_adapter(adapter) or getattr(adapter, "_num_data_shards", 1) > 1:
            return None
        if _KEPT not in vars(adapter):
            structure = keras.tree.lists_to_tuples(private(adapter, "_inputs"))
            leaves = list(map(_as_array, keras.tree.flatten(structure)))
            is_readable = all(map(is_dense, leaves)) and len(leaves[0])
            vars(adapter)[_KEPT] = cls(adapter, structure, leaves) if is_readable else None
        arrays: Arrays | None = vars(adapter)[_KEPT]
        return arrays

    @property
    def is_large(self) -> bool:
        return is_large(self.nbytes)

    @functools.cached_property
    def element_spec(self) -> Any:
        size = None if self.rows % self.batch_size else self.batch_size
        return self._spec(size)

    def secure_from(self, callbacks: list[Any]) -> None:
        """Keras trains on a copy, so what a callback writes to the user's arrays must not show."""
        if not self._is_secured:
            self._is_secured = True
            self._leaves = [
                np.array(leaf, dtype) if not self.is_large or may_change(leaf, callbacks) else leaf
                for leaf, dtype in zip(self._leaves, self._dtypes, strict=True)
            ]

    def take(self, rows: np.ndarray | slice) -> list[np.ndarray]:
        # `take` would first copy the whole of an array that is not contiguous.
        parts = (
            leaf.take(rows, 0)
            if isinstance(rows, np.ndarray) and leaf.flags.c_contiguous
            else leaf[rows]
            for leaf in self._leaves
        )
        return [np.asarray(each, dtype) for each, dtype in zip(parts, self._dtypes, strict=True)]

    def pieces(self, size: int) -> Iterator[list[np.ndarray]]:
        """One pass, `size` rows at a time."""
        order = self.order()
        for start in range(0, self.rows, size):
            rows = slice(start, start + size)
            yield self.take(rows if order is None else order[rows])

    def packed(self, leaves: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self._structure, leaves)

    def streamed(self) -> Any:
        """A dataset that reads a few pieces ahead, for as long as this object lives."""
        batch_bytes = max(self.nbytes * self.batch_size // self.rows, 1)
        batches = max(_PIECE_BYTES // batch_bytes, 1)
        is_even, dtypes = self.rows % self.batch_size == 0, list(map(tf.as_dtype, self._dtypes))
        # TensorFlow never lets go of a Python function.
        own: Any = weakref.proxy(self)

        def whole_order() -> np.ndarray:
            return np.arange(own.rows) if (order := own.order()) is None else order

        def take(rows: np.ndarray) -> Any:
            return own._take_aligned(rows)

        @tf.autograph.experimental.do_not_convert
        def read(rows: Any) -> Any:
            parts = tf.nest.flatten(tf.numpy_function(take, [rows], dtypes))
            for part, leaf in zip(parts, own._leaves, strict=True):
                part.set_shape([rows.shape[0], *leaf.shape[1:]])
            return own.packed(parts)

        numbers = called(tf.data.Dataset.range(1), whole_order, tf.TensorSpec([None], tf.int64))
        dataset = numbers.rebatch(batches * self.batch_size, is_even and batches == 1).map(read)
        if batches > 1:
            dataset = dataset.prefetch(1).rebatch(self.batch_size, is_even)
        return untuned(dataset.prefetch(2))

    def _take_aligned(self, rows: np.ndarray) -> list[np.ndarray]:
        """In memory that TensorFlow takes over without a copy."""
        parts = []
        for leaf, dtype in zip(self._leaves, self._dtypes, strict=True):
            parts.append(part := _aligned((len(rows), *leaf.shape[1:]), dtype))
            if leaf.flags.c_contiguous and leaf.dtype == dtype:
                leaf.take(rows, 0, part, "clip")  # To check the rows, it would copy twice.
            else:
                part[...] = leaf[rows]
        return parts

    def _spec(self, size: int | None) -> Any:
        pairs = zip(self._leaves, self._dtypes, strict=True)
        return self.packed([tf.TensorSpec((size, *leaf.shape[1:]), dtype) for leaf, dtype in pairs])


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _as_array(leaf: Any) -> Any:
    """Or whatever else Keras makes of it."""
    if not isinstance(leaf, np.ndarray):
        leaf = private(array_slicing(), "convert_to_sliceable")(leaf, "tensorflow")
    return np.asarray(leaf) if isinstance(leaf, np.ndarray | tf.Tensor) else leaf
