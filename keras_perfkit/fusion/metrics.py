"""Compiles what Keras does to the metrics between epochs, which can outlast a fused epoch."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit import _compat

_METHODS = ("reset_state", "result")


def compile_between_epochs(model: keras.Model) -> None:
    metrics = _compat.compiled_metrics(model)
    if metrics is not None and "reset_state" not in vars(metrics):
        vars(metrics).update({name: _compiled(metrics, name) for name in _METHODS})


def restore(model: keras.Model) -> None:
    metrics = _compat.compiled_metrics(model)
    for name in _METHODS if metrics is not None else ():
        vars(metrics).pop(name, None)


def _compiled(metrics: keras.Metric, name: str) -> Callable[[], Any]:
    method = getattr(metrics, name)
    function = _compat.quick_function(method)

    def call() -> Any:
        # A metric of the user's own may keep state in Python.
        is_stock = all(map(_compat.is_stock, metrics.metrics))
        return function() if metrics.built and is_stock and tf.executing_eagerly() else method()

    return call
