"""Keeps one image from oneDNN's reference code inside a SavedModel, whose ops cannot be replaced.

The image goes in twice, if an experiment shows that no sample's outputs depend on the others.
"""

import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_perfkit.engine.following import innermost_run
from keras_perfkit.engine.session import Session
from keras_perfkit.hub.keras_layer import KerasLayer
from keras_perfkit.kernels.kernel import is_float32
from keras_perfkit.kernels.single_images import may_be_single

_GUESSED_SIDE, _TOLERANCE = 96, 1e-4
_treats_images_alone = weakref.WeakKeyDictionary[keras.Layer, bool]()


def guard_modules(session: Session) -> None:
    for kind in (keras.layers.TFSMLayer, KerasLayer):
        session.wrap(kind, "call", _call)


def _call(own: Any, layer: Any, /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    # In training a module may draw numbers or update statistics, which a second image would change.
    trains = any(args) or kwargs.get("training")
    trains = trains and getattr(layer, "call_training_endpoint", layer.trainable)
    if trains or not _may_be_one_image(inputs) or kwargs.keys() - {"training"}:
        return own(layer, inputs, *args, **kwargs)
    if layer not in _treats_images_alone:
        _treats_images_alone[layer] = _experiment(lambda images: own(layer, images), inputs.shape)
    if not _treats_images_alone[layer]:
        return own(layer, inputs, *args, **kwargs)
    rows = tf.shape(inputs)[0]
    places = tf.minimum(tf.range(tf.where(rows == 1, 2, rows)), rows - 1)
    outputs = own(layer, tf.gather(inputs, places), *args, **kwargs)
    return tf.nest.map_structure(lambda each: each[: inputs.shape[0] or rows], outputs)


def _may_be_one_image(inputs: Any) -> bool:
    if not (is_float32(inputs) and inputs.shape.rank == 4):
        return False
    # Outside a run, an open size is mostly that of a model being built, and not worth a trial.
    return bool(inputs.shape[0] or innermost_run()) and may_be_single(inputs.shape[0])


def _experiment(call: Any, shape: Any) -> bool:
    """Whether an image gets the same beside itself as in a larger batch of others."""
    sides = [size or _GUESSED_SIDE for size in shape[1:]]
    images = np.random.default_rng(0).random((3, *sides), "float32")
    images[1:] = 1 - 64 * images[1:]
    try:
        with tf.init_scope():
            pair, three = (call(tf.constant(each)) for each in (images[[0, 0]], images))
            for one, other in zip(*map(tf.nest.flatten, (pair, three)), strict=True):
                tolerance = _TOLERANCE * np.abs(one).max()
                is_the_same = np.allclose(one[0], other[0], 0, tolerance)
                if (len(one), len(other), is_the_same) != (2, 3, True):
                    return False
    except Exception:  # As from a detector that takes one image only.
        return False
    return True
