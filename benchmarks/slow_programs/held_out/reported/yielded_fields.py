"""`from_generator` hands over one record of ten fields at a time, far slower than slices would.

After https://github.com/tensorflow/tensorflow/issues/56258, with its ten fields. It times the
dataset alone, so the network and the sizes are ours.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(1)
NAMES = [f"field_{number}" for number in range(9)]
table = np.random.rand(10_240, len(NAMES)).astype("float32")
targets = table[:, 0] * table[:, 1] + table[:, 2]


def records():
    for row, target in zip(table, targets, strict=True):
        yield dict(zip(NAMES, row, strict=True)), target


number = tf.TensorSpec((), tf.float32)
train = tf.data.Dataset.from_generator(
    records, output_signature=(dict.fromkeys(NAMES, number), number)
)
inputs = {name: keras.Input((), name=name) for name in NAMES}
x = layers.Dense(64, activation="relu")(ops.stack(list(inputs.values()), axis=1))
model = keras.Model(inputs, layers.Dense(1)(layers.Dense(64, activation="relu")(x)))
model.compile("adam", "mse")
model.fit(train.batch(128).prefetch(tf.data.AUTOTUNE), epochs=3)
