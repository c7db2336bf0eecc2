"""Finds how often anything in a `fit` looks at the metrics in its batch logs."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit import _compat
from keras_perfkit.training.hook_timer import acts_on_each_batch

_PROGRESS_BAR_LAG_SECONDS = 0.5


def lag_that_goes_unseen(model: keras.Model, callbacks: list[Any]) -> float:
    """For how many seconds batch logs may go without the metrics."""
    # Reading a metric takes all workers at once, and an eager step reads it by itself.
    has_strategy = model.distribute_strategy is not tf.distribute.get_strategy()
    if has_strategy or tf.distribute.has_strategy() or model.run_eagerly:
        return 0.0
    return min(map(_lag_for, callbacks), default=math.inf)


def _lag_for(callback: Any) -> float:
    kind, stock = type(callback), keras.callbacks
    if not acts_on_each_batch(callback) or kind is stock.TerminateOnNaN:
        return math.inf
    if kind in (stock.ModelCheckpoint, stock.BackupAndRestore) and callback.save_freq == "epoch":
        return math.inf
    if kind is stock.TensorBoard and callback.update_freq == "epoch":
        return math.inf
    if kind is stock.ProgbarLogger and not _compat.progress_bar_ends_with_a_mean():
        return _PROGRESS_BAR_LAG_SECONDS if callback.verbose == 1 else math.inf
    return 0.0
