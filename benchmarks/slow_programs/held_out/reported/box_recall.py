"""A detector's epochs are far longer, as its boxes are decoded and scored in each step.

After https://github.com/keras-team/keras-cv/issues/1068, which is about RetinaNet on a GPU. The
small detector, the pictures and the code of the metric are ours.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
SIDE, CELLS, CLASSES = 32, 16, 20
rows, columns = np.indices((CELLS, CELLS)).reshape(2, -1) * SIDE / CELLS
ANCHORS = np.stack([rows - 4, columns - 4, rows + 4, columns + 4], axis=1).astype("float32")
pictures = np.random.rand(1280, SIDE, SIDE, 3).astype("float32")
has_object = pictures[:, ::2, ::2, 0].reshape(len(pictures), -1) > 0.97
kinds = np.eye(CLASSES)[np.random.randint(CLASSES, size=has_object.shape)] * has_object[..., None]
shifts = np.random.normal(0, 0.3, (*has_object.shape, 4))
targets = np.concatenate([shifts, kinds], axis=-1).astype("float32")


def detection_loss(wanted, found):
    misplacement = keras.losses.huber(wanted[..., :4], found[..., :4])
    confusion = keras.losses.binary_crossentropy(wanted[..., 4:], found[..., 4:], from_logits=True)
    return confusion + misplacement * tf.reduce_max(wanted[..., 4:], axis=-1)


def recall(wanted, found):
    boxes, _, classes, _ = tf.image.combined_non_max_suppression(
        (ANCHORS + found[..., :4])[:, :, None],
        tf.sigmoid(found[..., 4:]),
        100,
        100,
        clip_boxes=False,
    )
    true_boxes, boxes = (ANCHORS + wanted[..., :4])[:, :, None], boxes[:, None]
    is_near = tf.reduce_max(tf.abs(true_boxes - boxes), axis=-1) < 2
    is_same_kind = tf.gather(wanted[..., 4:], tf.cast(classes, tf.int32), axis=2, batch_dims=1) > 0
    hits = tf.reduce_sum(tf.cast(tf.reduce_any(is_near & is_same_kind, axis=2), tf.float32))
    return hits / tf.reduce_sum(wanted[..., 4:])


model = keras.Sequential(
    [
        keras.Input((SIDE, SIDE, 3)),
        layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.Conv2D(4 + CLASSES, 1),
        layers.Reshape((CELLS * CELLS, 4 + CLASSES)),
    ]
)
model.compile("adam", detection_loss, metrics=[recall])
model.fit(pictures, targets, batch_size=16, epochs=5)
