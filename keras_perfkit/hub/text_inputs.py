"""Lets a text model take pandas columns, NumPy strings and lists of `str`."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_perfkit.engine.session import Session
from keras_perfkit.internals.keras_loops import array_slicing, data_adapters


@functools.cache
def let_keras_take_text() -> Session:
    """For the rest of the process, since Keras refuses such data before any layer sees it."""
    session = Session()
    session.wrap(data_adapters(), "get_data_adapter", _with_text_converted)
    # `validation_split` comes here first.
    session.wrap(array_slicing(), "convert_to_sliceable", _with_text_converted)
    return session


def text_as_tensors(data: Any) -> Any:
    """`data` with each column of text as a tensor. Without one, it is the same object."""
    if type(data) is list and data and all(isinstance(each, str | bytes) for each in data):
        return tf.constant(data)
    if type(data) in (list, tuple, dict):
        parts = list(data.values() if type(data) is dict else data)
        converted = list(map(text_as_tensors, parts))
        if all(new is old for new, old in zip(converted, parts, strict=True)):
            return data
        is_dict = type(data) is dict
        return dict(zip(data, converted, strict=True)) if is_dict else type(data)(converted)
    return _column_as_tensor(data) if _may_hold_text(data) else data


def _may_hold_text(data: Any) -> bool:
    if not hasattr(data, "__array__") or isinstance(data, np.generic):
        return False
    dtypes = [data.dtype] if hasattr(data, "dtype") else getattr(data, "dtypes", ())
    kinds = {getattr(dtype, "kind", None) for dtype in dtypes}
    return bool(kinds) and kinds <= set("OSTU")


def _column_as_tensor(column: Any) -> Any:
    values = np.asarray(column, dtype=object)
    is_text = [isinstance(each, str | bytes) for each in values.flat]
    if not any(is_text):
        return column
    if not all(is_text):
        first = is_text.index(False)
        raise ValueError(
            f"A column of text holds {values.flat[first]!r} in row "
            f"{np.unravel_index(first, values.shape)[0]}, counted from 0. Drop such rows, or fill "
            'them, as with `column.fillna("").astype(str)`.'
        )
    return tf.constant(values, tf.string)


def _with_text_converted(own: Any, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    return own(text_as_tensors(x), *args, **kwargs)
