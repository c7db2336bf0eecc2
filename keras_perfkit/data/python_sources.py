"""Datasets whose elements come from Python, made without `from_generator`.

With that, TensorFlow 2.22 has glibc map each block over 128 KiB anew for the rest of the process,
so that every later step faults its tensors in again.
"""

import collections
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_perfkit.internals.tf_data import as_elements, as_tensors, dtypes_in


def called(turns: Any, function: Callable[[], Any], spec: Any) -> Any:
    """What `function` gives, once for each element of `turns`."""

    @tf.autograph.experimental.do_not_convert
    def flat() -> list[Any]:
        return as_tensors(spec, function())

    @tf.autograph.experimental.do_not_convert
    def call(_: Any) -> Any:
        return as_elements(spec, tf.py_function(flat, [], dtypes_in(spec)))

    return turns.map(call)


def drained(waiting: collections.deque[Any], spec: Any) -> Any:
    """Takes each element from `waiting` as it is asked for, and ends if there is none."""

    @tf.autograph.experimental.do_not_convert
    def has_more(_: Any) -> Any:
        return tf.ensure_shape(tf.numpy_function(lambda: bool(waiting), [], tf.bool), [])

    turns = tf.data.Dataset.from_tensors(0).repeat().take_while(has_more)
    return called(turns, waiting.popleft, spec)
